//! Running `kernels.c` on the CPU, over a simulator's memory. `cpu.c` is the other half.

use std::{
    collections::{BTreeMap, btree_map::Entry},
    ffi::{c_int, c_void},
    ptr, thread,
    time::{Duration, Instant},
};

use super::{Launch, Memory};

/// A kernel measures time by counting its polls of the host, so each is made to last this long.
const POLL: Duration = Duration::from_micros(8);

/// One launch's view of the simulator.
struct Device<'a> {
    memory: &'a mut dyn Memory,
    /// By address: the elements of arrays that the kernel has pointers to.
    elements: BTreeMap<u64, Element>,
    /// When the next poll is due.
    next_poll: Option<Instant>,
    refusal: Option<String>,
}

/// A copy of some bytes of the device, which is written back after the launch if it has changed.
struct Element {
    original: Vec<u8>,
    /// Words, so that the copy is aligned for any struct.
    words: Vec<u64>,
}

#[repr(C)]
struct Callbacks {
    /// Gives a pointer to `len` bytes at an address, the same one for the whole launch.
    element: extern "C" fn(&mut Device, u64, usize) -> *mut u64,
    /// Reads a pinned word that the host uses meanwhile.
    load: extern "C" fn(&mut Device, u64, &mut u32) -> c_int,
    /// Writes such a word.
    store: extern "C" fn(&mut Device, u64, u32) -> c_int,
    copy: extern "C" fn(&mut Device, u64, u64, u64) -> c_int,
    /// Gives the [`digest`](super::digest) of a range.
    digest: extern "C" fn(&mut Device, u64, u64, &mut u32) -> c_int,
}

unsafe extern "C" {
    fn hostpin_run_on_cpu(
        callbacks: *const c_void,
        device: *mut c_void,
        kernel: usize,
        argument: *const u8,
    );
}

pub(super) fn run(launch: &Launch, memory: &mut dyn Memory) -> Result<(), String> {
    let callbacks = Callbacks { element, load, store, copy, digest };
    let mut device = Device { memory, elements: BTreeMap::new(), next_poll: None, refusal: None };
    let (callbacks, context) = ((&raw const callbacks).cast(), (&raw mut device).cast());
    // SAFETY: the argument is the struct that this kernel takes, and the kernel follows no pointer
    // but those that `element` gives it, which live as long as `device`.
    unsafe { hostpin_run_on_cpu(callbacks, context, launch.kernel(), launch.argument().as_ptr()) };
    device.refusal.map_or(Ok(()), Err)?;
    for (address, Element { original, words }) in device.elements {
        let bytes = Vec::from_iter(words.into_iter().flat_map(u64::to_ne_bytes));
        if bytes[..original.len()] != original {
            device.memory.write(address, &bytes[..original.len()])?;
        }
    }
    Ok(())
}

impl Device<'_> {
    /// What a callback answers: 1 if the access was allowed, and otherwise 0.
    fn answer(&mut self, access: Result<(), String>) -> c_int {
        self.refusal = access.err();
        self.refusal.is_none().into()
    }

    fn read(&mut self, address: u64, len: usize) -> Result<Vec<u8>, String> {
        let mut bytes = vec![0; len];
        self.memory.read(address, &mut bytes).map(|()| bytes)
    }
}

extern "C" fn element(device: &mut Device, address: u64, len: usize) -> *mut u64 {
    let element = match device.elements.entry(address) {
        Entry::Occupied(known) => known.into_mut(),
        Entry::Vacant(unknown) => {
            let mut bytes = vec![0; len.next_multiple_of(8)];
            if let Err(cause) = device.memory.read(address, &mut bytes[..len]) {
                device.refusal = Some(cause);
                return ptr::null_mut();
            }
            let words = bytes.as_chunks().0.iter().copied().map(u64::from_ne_bytes).collect();
            unknown.insert(Element { original: bytes[..len].into(), words })
        }
    };
    if element.original.len() != len {
        device.refusal = Some(format!("two arrays overlap at {address:#x}"));
        return ptr::null_mut();
    }
    element.words.as_mut_ptr()
}

extern "C" fn load(device: &mut Device, address: u64, word: &mut u32) -> c_int {
    let due = device.next_poll.get_or_insert_with(Instant::now);
    while Instant::now() < *due {
        thread::yield_now();
    }
    *due += POLL;
    let mut bytes = [0; 4];
    let read = device.memory.read(address, &mut bytes);
    *word = u32::from_ne_bytes(bytes);
    device.answer(read)
}

extern "C" fn store(device: &mut Device, address: u64, word: u32) -> c_int {
    let written = device.memory.write(address, &word.to_ne_bytes());
    device.answer(written)
}

extern "C" fn copy(device: &mut Device, target: u64, source: u64, len: u64) -> c_int {
    let bytes = device.read(source, len as usize);
    let copied = bytes.and_then(|bytes| device.memory.write(target, &bytes));
    device.answer(copied)
}

extern "C" fn digest(device: &mut Device, address: u64, len: u64, sum: &mut u32) -> c_int {
    let summed = device.read(address, len as usize).map(|bytes| *sum = super::digest(&bytes, 0));
    device.answer(summed)
}
