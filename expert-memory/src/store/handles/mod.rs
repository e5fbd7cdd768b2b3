//! What an engine holds: leases on experts, loans of VRAM, the banks that slots lie in, and steps.

mod bank;
mod lease;
mod loan;
mod step;

pub use self::{
    bank::{Bank, BankPart},
    lease::Lease,
    loan::Loan,
    step::Step,
};
