//! A real kernel that reads pinned memory in place, through its device alias.

use std::{ffi::c_void, ptr};

use anyhow::{Context, Result, ensure};
use expert_memory::{ExpertSource, Store, Tier};
use hostpin_hal::{CopyOp, DeviceBuffer, HostBuffer, HostTimeline, Queue, Transfer};

use crate::{
    pins::Pinned,
    replay::{self, Noise},
    rig::{Rig, place},
};

const PTX: &str = concat!(include_str!("copy.ptx"), "\0");
const THREADS: u32 = 256;

/// `cuLaunchKernel`: the function, the grid, the block, shared bytes, the stream and two lists.
type Launch = unsafe extern "C" fn(
    usize,
    u32,
    u32,
    u32,
    u32,
    u32,
    u32,
    u32,
    usize,
    *mut *mut c_void,
    *mut *mut c_void,
) -> u32;

struct Kernel<'a> {
    rig: &'a Rig<'a>,
    function: usize,
}

impl<'a> Kernel<'a> {
    /// Loads it into the first device's primary context, which stays current.
    fn load(rig: &'a Rig) -> Result<Self> {
        let (mut context, mut module, mut function) = (0_usize, 0_usize, 0_usize);
        let (image, name) = (PTX.as_ptr() as usize, c"copy".as_ptr() as usize);
        // SAFETY: each call has the arguments of `cuda.h`, and both texts are terminated.
        unsafe {
            rig.call("cuDevicePrimaryCtxRetain", &[place(&mut context), 0])?;
            rig.call("cuCtxPushCurrent_v2", &[context])?;
            rig.call("cuModuleLoadData", &[place(&mut module), image])?;
            rig.call("cuModuleGetFunction", &[place(&mut function), module, name])?;
        }
        Ok(Self { rig, function })
    }

    /// Copies `len` bytes and waits.
    ///
    /// # Safety
    ///
    /// The device may read that many at `from` and write them at `to`.
    unsafe fn copy(&self, to: u64, from: u64, len: usize) -> Result<()> {
        let mut values = [to, from, len as u64];
        let mut arguments = values.each_mut().map(|value| ptr::from_mut(value).cast());
        let (blocks, list) = (u32::try_from(len)?.div_ceil(THREADS), arguments.as_mut_ptr());
        // SAFETY: the caller's promise, and the arguments are the kernel's three.
        unsafe {
            let launch = self.rig.function::<Launch>("cuLaunchKernel")?;
            let code =
                launch(self.function, blocks, 1, 1, THREADS, 1, 1, 0, 0, list, ptr::null_mut());
            ensure!(code == 0, "cuLaunchKernel returned {code}");
            self.rig.call("cuCtxSynchronize", &[])
        }
    }
}

pub fn read_by_a_kernel(rig: &mut Rig) -> Result<()> {
    let backend = rig.open()?;
    let kernel = Kernel::load(rig)?;
    for set in Pinned::every_kind(rig, &backend)? {
        let device = set.device_buffer(&backend)?;
        let mut to = device.address();
        for block in &set.blocks {
            let alias = block.device_alias().with_context(|| format!("{}: no alias", set.name))?;
            // SAFETY: the block is pinned, and the device's buffer has room for all of them.
            unsafe { kernel.copy(to, alias, block.size()) }.context(set.name.clone())?;
            to += block.size() as u64;
        }
        set.check(&backend, device)?;
    }

    let (source, queue) = (Noise::new()?, Queue::new(&backend)?);
    let store = Store::load(backend.clone(), source.clone(), &replay::config())?;
    let all: Vec<_> = source.catalog().experts().iter().map(|expert| expert.id).collect();
    let lease = store.lease(&all, &HostTimeline::shared())?;
    let pinned: Vec<_> = lease.experts().filter(|view| view.tier() == Tier::Pinned).collect();
    ensure!(!pinned.is_empty(), "no expert is pinned");
    for view in pinned {
        let device = DeviceBuffer::allocate(&backend, view.size())?;
        let alias = view.device_alias().context("a pinned expert has no alias")?;
        // SAFETY: the lease keeps the expert, and the device's buffer is as large.
        unsafe { kernel.copy(device.address(), alias, view.size()) }?;
        let mut back = Transfer::new(HostBuffer::map(view.size(), false)?);
        queue.download([CopyOp::new(&device.into(), &mut back)])?;
        ensure!(view.host_bytes() == Some(back.wait()?), "wrong bytes in {}", view.expert().id);
    }
    Ok(())
}
