//! A program written against the Rust API of version 0.1.0. It only has to compile.
//!
//! The modules name every function, field, variant, constant and trait implementation that rustdoc
//! listed for that version, each with its type. They are frozen: if one stops compiling, a released
//! program has too, so mend the library and not the module.

#![allow(dead_code, reason = "nothing here is called")]
#![allow(clippy::all, clippy::undocumented_unsafe_blocks, reason = "calls only forward")]

macro_rules! implements {
    ($type:ty: $($bound:path),*) => {
        const _: fn() = || {
            fn is<T: $($bound +)*>() {}
            is::<$type>();
        };
    };
}

mod backends;
mod hal;
mod memory;

/// A third party's type with only the methods that each trait required.
struct Minimal;

/// One that also overrides every default.
struct Complete;

fn same<T>(value: T) -> T {
    value
}
