//! What the system knows of writes to a file.

/// What a [`WriteWatch`](crate::os::WriteWatch) has seen since it began.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Writes {
    /// No program wrote to the file.
    None,
    /// A program wrote to the file, or had it open for writing and so could write through a mapping.
    Possible,
    /// The system does not tell, as on a network file system.
    Unknown,
}
