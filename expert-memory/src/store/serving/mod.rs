//! What an engine holds: leases on experts, loans of VRAM, and the banks that slots lie in.

mod bank;
mod lease;
mod loan;

pub use self::{bank::Bank, lease::Lease, loan::Loan};
