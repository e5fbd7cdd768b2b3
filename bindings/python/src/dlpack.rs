//! The producer's side of DLPack 1.1, and of the unversioned form before it.

use std::ffi::CStr;

use expert_memory::{Part, hal::Held};
use pyo3::{ffi, prelude::*};

const VERSION: [u32; 2] = [1, 1];
const READ_ONLY: u64 = 1;

/// `DLDevice`.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(C)]
pub struct Device {
    pub kind: i32,
    pub index: i32,
}

impl Device {
    pub const CPU: Self = Self { kind: 1, index: 0 };

    pub fn cuda(index: usize) -> Self {
        Self { kind: 2, index: index as i32 }
    }

    pub fn rocm(index: usize) -> Self {
        Self { kind: 10, index: index as i32 }
    }
}

/// `DLDataType`.
#[derive(Clone, Copy)]
#[repr(C)]
struct DataType {
    code: u8,
    bits: u8,
    lanes: u16,
}

impl DataType {
    const BYTE: Self = Self { code: 1, bits: 8, lanes: 1 };

    /// The type that safetensors and GGUF call `name`, unless it is packed in blocks.
    fn named(name: &str) -> Option<Self> {
        let (code, bits) = match name {
            "I8" | "I16" | "I32" | "I64" => (0, name[1..].parse().ok()?),
            "U8" | "U16" | "U32" | "U64" => (1, name[1..].parse().ok()?),
            "F16" | "F32" | "F64" => (2, name[1..].parse().ok()?),
            "BF16" => (4, 16),
            "C64" => (5, 64),
            "BOOL" => (6, 8),
            "F8_E4M3" => (10, 8),
            "F8_E4M3FNUZ" => (11, 8),
            "F8_E5M2" => (12, 8),
            "F8_E5M2FNUZ" => (13, 8),
            "F8_E8M0" => (14, 8),
            _ => return None,
        };
        Some(Self { code, bits, lanes: 1 })
    }
}

/// How a range of bytes reads as an array.
pub struct Layout {
    dtype: DataType,
    shape: Vec<i64>,
    /// In elements.
    strides: Vec<i64>,
}

impl Layout {
    /// Typed and shaped where that accounts for exactly the part's bytes, and otherwise flat bytes.
    pub fn of(part: &Part) -> Self {
        let typed = || {
            let dtype = DataType::named(&part.dtype)?;
            let shape = part.shape.iter().map(|&length| length.try_into().ok());
            let shape: Vec<i64> = shape.collect::<Option<_>>()?;
            // From the inside, so that no stride overflows either.
            let element = i64::from(dtype.bits / 8);
            let bytes = shape.iter().rev().try_fold(element, |sum, &n| sum.checked_mul(n))?;
            (bytes == part.bytes as i64).then(|| Self::row_major(dtype, shape))
        };
        typed().unwrap_or_else(|| Self::row_major(DataType::BYTE, vec![part.bytes as i64]))
    }

    /// `count` such arrays as one, each `stride` bytes after the last: a multiple of any element.
    pub fn repeated(mut self, count: usize, stride: usize) -> Self {
        self.shape.insert(0, count as i64);
        self.strides.insert(0, stride as i64 / i64::from(self.dtype.bits / 8));
        self
    }

    fn row_major(dtype: DataType, shape: Vec<i64>) -> Self {
        let strides =
            (1..=shape.len()).map(|inner| shape[inner..].iter().rev().product()).collect();
        Self { dtype, shape, strides }
    }
}

/// Memory to hand to a framework.
pub struct Export {
    pub device: Device,
    pub address: u64,
    pub layout: Layout,
    pub writable: bool,
    /// Keeps the memory valid, and is dropped with the framework's tensor.
    pub owner: Held,
}

impl Export {
    /// The capsule that `from_dlpack` consumes.
    pub fn into_capsule(self, py: Python<'_>, versioned: bool) -> PyResult<Bound<'_, PyAny>> {
        if versioned { capsule::<Versioned>(py, self) } else { capsule::<Unversioned>(py, self) }
    }
}

/// `DLTensor`.
#[repr(C)]
struct Tensor {
    data: u64,
    device: Device,
    ndim: i32,
    dtype: DataType,
    shape: *mut i64,
    strides: *mut i64,
    byte_offset: u64,
}

const _: () = assert!(size_of::<usize>() == size_of::<u64>(), "`Tensor::data` is a pointer");

/// `DLManagedTensorVersioned`.
#[repr(C)]
struct Versioned {
    version: [u32; 2],
    manager_ctx: Box<Context>,
    deleter: unsafe extern "C" fn(*mut Self),
    flags: u64,
    tensor: Tensor,
}

/// `DLManagedTensor`.
#[repr(C)]
struct Unversioned {
    tensor: Tensor,
    manager_ctx: Box<Context>,
    deleter: unsafe extern "C" fn(*mut Self),
}

/// What a tensor's pointers point into.
struct Context {
    _shape: Vec<i64>,
    _strides: Vec<i64>,
    _owner: Held,
}

trait Managed {
    /// The capsule's name until a consumer renames it and so takes the tensor over.
    const NAME: &'static CStr;

    fn new(tensor: Tensor, context: Box<Context>, flags: u64) -> Self;
}

impl Managed for Versioned {
    const NAME: &'static CStr = c"dltensor_versioned";

    fn new(tensor: Tensor, manager_ctx: Box<Context>, flags: u64) -> Self {
        Self { version: VERSION, manager_ctx, deleter: delete, flags, tensor }
    }
}

impl Managed for Unversioned {
    const NAME: &'static CStr = c"dltensor";

    fn new(tensor: Tensor, manager_ctx: Box<Context>, _flags: u64) -> Self {
        Self { tensor, manager_ctx, deleter: delete }
    }
}

fn capsule<M: Managed>(py: Python<'_>, export: Export) -> PyResult<Bound<'_, PyAny>> {
    let Export { device, address, layout, writable, owner } = export;
    let Layout { dtype, mut shape, mut strides } = layout;
    let tensor = Tensor {
        data: address,
        device,
        ndim: shape.len() as i32,
        dtype,
        shape: shape.as_mut_ptr(),
        strides: strides.as_mut_ptr(),
        byte_offset: 0,
    };
    let context = Box::new(Context { _shape: shape, _strides: strides, _owner: owner });
    let flags = if writable { 0 } else { READ_ONLY };
    let managed = Box::into_raw(Box::new(M::new(tensor, context, flags)));
    // SAFETY: the name is static, and the capsule owns `managed` unless it could not be made.
    unsafe {
        let capsule = ffi::PyCapsule_New(managed.cast(), M::NAME.as_ptr(), Some(destroy::<M>));
        Bound::from_owned_ptr_or_err(py, capsule).inspect_err(|_| delete(managed))
    }
}

/// # Safety
///
/// `managed` was made by [`capsule`], and is not used again.
unsafe extern "C" fn delete<M>(managed: *mut M) {
    // SAFETY: the caller's promise.
    drop(unsafe { Box::from_raw(managed) });
}

/// # Safety
///
/// Python is destroying `capsule`, which [`capsule`] made with the same `M`.
unsafe extern "C" fn destroy<M: Managed>(capsule: *mut ffi::PyObject) {
    // SAFETY: a capsule that still has its name was never consumed, so the tensor is still ours.
    unsafe {
        if ffi::PyCapsule_IsValid(capsule, M::NAME.as_ptr()) == 1 {
            delete(ffi::PyCapsule_GetPointer(capsule, M::NAME.as_ptr()).cast::<M>());
        }
    }
}
