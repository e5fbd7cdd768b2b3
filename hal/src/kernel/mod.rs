//! The project's three kernels, in the forms that drivers load, and built for a simulator.
//!
//! A backend that can run them has [`Backend::create_stream`](crate::Backend::create_stream) and
//! [`Timeline::launch`](crate::Timeline::launch). It needs to know nothing of what they do.

pub(crate) mod abi;
mod arrays;
#[cfg(cpu_kernels)]
mod cpu;

use std::ffi::CStr;

pub use arrays::Arrays;

const fn terminated(text: &str) -> &CStr {
    match CStr::from_bytes_with_nul(text.as_bytes()) {
        Ok(text) => text,
        Err(_) => panic!("the text has a zero before its end"),
    }
}

/// The source, as CUDA, HIP or OpenCL C. It needs no header.
pub const SOURCE: &CStr = terminated(concat!(
    include_str!("dialects.h"),
    include_str!("copy.h"),
    include_str!("kernels.c"),
    "\0"
));
/// The source built for NVIDIA's cards, from Pascal on.
pub const PTX: &CStr = terminated(concat!(include_str!("kernels.ptx"), "\0"));
/// The source built for OpenCL and Level Zero. The kernels follow addresses that they are not
/// told of as pointers.
pub const SPIRV: &[u8] = include_bytes!("kernels.spv");

/// The kernels' names.
pub const NAMES: &[&CStr] = &[c"hostpin_resolve", c"hostpin_copy", c"hostpin_digest"];
/// The threads of a block.
pub const THREADS: u32 = 256;

/// Whether [`Launch::simulate`] works, which takes a C compiler when this crate is built.
pub const CAN_SIMULATE: bool = cfg!(cpu_kernels);

/// The first reads of so many blocks keep a link of 50 GB/s busy while a call plans its misses.
const COPYING_BLOCKS: u32 = 64;

/// A simulator's device memory and pinned memory, as a kernel addresses them. An error says why the
/// kernel may not make that access.
///
/// The host uses the pinned words of a doorbell at the same time. So an access to four aligned
/// bytes of pinned memory must be atomic, and acquire or release.
pub trait Memory {
    /// Reads at `address`.
    fn read(&mut self, address: u64, into: &mut [u8]) -> Result<(), String>;

    /// Writes at `address`.
    fn write(&mut self, address: u64, bytes: &[u8]) -> Result<(), String>;
}

/// One run of one kernel.
#[derive(Clone, Copy, Debug)]
pub struct Launch {
    argument: Argument,
    blocks: u32,
}

#[derive(Clone, Copy, Debug)]
enum Argument {
    Resolve(abi::Resolve),
    Copy(abi::Copy),
    Digest(abi::Digest),
}

impl Launch {
    pub(crate) fn resolve(argument: abi::Resolve) -> Self {
        Self { argument: Argument::Resolve(argument), blocks: COPYING_BLOCKS }
    }

    pub(crate) fn copy(argument: abi::Copy) -> Self {
        Self { argument: Argument::Copy(argument), blocks: COPYING_BLOCKS }
    }

    /// The launch with this [`kernel`](Self::kernel), these [`blocks`](Self::blocks) and this
    /// [`argument`](Self::argument), for an emulated driver. `None` if no kernel takes them.
    pub fn from_parts(kernel: usize, blocks: u32, argument: &[u8]) -> Option<Self> {
        fn read<T: abi::Plain>(bytes: &[u8]) -> Option<T> {
            // SAFETY: there are enough bytes, and any bytes are a plain value.
            let value = || unsafe { bytes.as_ptr().cast::<T>().read_unaligned() };
            (bytes.len() == size_of::<T>()).then(value)
        }
        let argument = match kernel {
            0 => Argument::Resolve(read(argument)?),
            1 => Argument::Copy(read(argument)?),
            2 => Argument::Digest(read(argument)?),
            _ => return None,
        };
        (blocks > 0).then_some(Self { argument, blocks })
    }

    /// The kernel's position in [`NAMES`].
    pub fn kernel(&self) -> usize {
        match self.argument {
            Argument::Resolve(_) => 0,
            Argument::Copy(_) => 1,
            Argument::Digest(_) => 2,
        }
    }

    /// The blocks of [`THREADS`] to run, in one dimension.
    pub fn blocks(&self) -> u32 {
        self.blocks
    }

    /// The kernel's one argument, a struct that is passed by value.
    pub fn argument(&self) -> &[u8] {
        match &self.argument {
            Argument::Resolve(argument) => abi::bytes_of(argument),
            Argument::Copy(argument) => abi::bytes_of(argument),
            Argument::Digest(argument) => abi::bytes_of(argument),
        }
    }

    /// Runs the kernel's own source on this thread. It ends at the first access that `memory` refuses.
    #[cfg_attr(not(cpu_kernels), expect(unused_variables))]
    pub fn simulate(&self, memory: &mut dyn Memory) -> Result<(), String> {
        #[cfg(cpu_kernels)]
        return cpu::run(self, memory);
        #[cfg(not(cpu_kernels))]
        Err("the kernels were not built for the CPU".into())
    }
}

/// The wrapping sum of the little-endian words of `bytes`, each times an odd number for its place.
/// `offset`, a multiple of 4, is where they start in their slot. Zeros add nothing.
pub fn digest(bytes: &[u8], offset: usize) -> u32 {
    let weight = |place: usize| (2 * (offset / 4 + place) + 1) as u32;
    let (words, rest) = bytes.as_chunks::<4>();
    let mut last = [0; 4];
    last[..rest.len()].copy_from_slice(rest);
    let words = words.iter().chain([&last]).enumerate();
    words.fold(0, |sum, (place, word)| {
        sum.wrapping_add(u32::from_le_bytes(*word).wrapping_mul(weight(place)))
    })
}
