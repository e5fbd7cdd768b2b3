//! Structs that begin with their own size, so that either side can be the newer one.

use std::{mem::MaybeUninit, slice};

use crate::{
    HostpinStatus,
    arguments::null,
    status::{Failure, Result},
};

/// More than any struct will have, so that most sizes which were never set are caught.
const MAX_SIZE: usize = 4096;

/// # Safety
///
/// The type is `repr(C)`, has no padding, and begins with `struct_size: usize`.
pub(crate) unsafe trait SizedStruct: Copy {}

/// A sized struct that the caller fills.
///
/// # Safety
///
/// Any bytes are a value of the type.
pub(crate) unsafe trait Input: SizedStruct {}

/// The caller's struct, with zero in the fields that it is too old to have.
///
/// # Safety
///
/// `from` is null or points to as many readable bytes as its `struct_size` says.
pub(crate) unsafe fn read<T: Input>(from: *const T, name: &str) -> Result<T> {
    // SAFETY: the caller's promise.
    let bytes = unsafe { slice::from_raw_parts(from.cast::<u8>(), size(from, name)?) };
    let (known, unknown) = bytes.split_at(bytes.len().min(size_of::<T>()));
    if unknown.iter().any(|&byte| byte != 0) {
        let version = env!("CARGO_PKG_VERSION");
        let cause = format!("`{name}` sets a field that is newer than hostpin {version}");
        return Err(Failure(HostpinStatus::Unsupported, cause));
    }
    let mut value = MaybeUninit::<T>::zeroed();
    // SAFETY: `known` fits the value, and any bytes are an `Input`.
    unsafe {
        value.as_mut_ptr().cast::<u8>().copy_from_nonoverlapping(known.as_ptr(), known.len());
        Ok(value.assume_init())
    }
}

/// Fills as much of the caller's struct as it has, with zero in the fields that are newer than
/// this library. Its `struct_size` stays, so the caller can use it again.
///
/// # Safety
///
/// `to` is null or points to as many writable bytes as its `struct_size` says.
#[inline(always)]
pub(crate) unsafe fn write<T: SizedStruct>(to: *mut T, value: T) -> Result {
    // SAFETY: the caller's promise. Every write is within `size`, which covers `struct_size`.
    unsafe {
        let size = size(to, "out")?;
        if size == size_of::<T>() {
            to.write(value);
        } else {
            let bytes = to.cast::<u8>();
            bytes.write_bytes(0, size);
            bytes.copy_from_nonoverlapping((&raw const value).cast(), size.min(size_of::<T>()));
        }
        to.cast::<usize>().write(size);
    }
    Ok(())
}

/// # Safety
///
/// `of` is null or points to a `struct_size`.
#[inline(always)]
unsafe fn size<T: SizedStruct>(of: *const T, name: &str) -> Result<usize> {
    // SAFETY: the caller's promise.
    let size = *unsafe { of.cast::<usize>().as_ref() }.ok_or_else(|| null(name))?;
    // No version of a struct ends inside a word, and half a pointer must never be followed.
    if (1..=MAX_SIZE).contains(&size) && size.is_multiple_of(size_of::<usize>()) {
        return Ok(size);
    }
    Err(unset(name, size))
}

#[cold]
fn unset(name: &str, size: usize) -> Failure {
    Failure::invalid(format!(
        "`{name}` has a struct_size of {size}; initialise it with HOSTPIN_INIT"
    ))
}
