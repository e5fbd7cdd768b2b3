//! The `hostpin` command.

fn main() {}
