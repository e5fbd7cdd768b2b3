//! AMD GPUs, through HIP 5, 6 or 7.

mod card;
mod driver;
mod policy;
pub(crate) mod sys;

use std::{ffi::c_int, sync::Arc};

use card::Card;
use driver::Hip;
use hostpin_hal::{Backend, DeviceInfo, DeviceKind, Held, Result};
use sys::{Api, hipDeviceAttributeIntegrated};

use crate::{
    BackendKind, DeviceSelector, Libraries,
    native::{Gpu, out, text},
};

const KIND: BackendKind = BackendKind::Hip;

pub(crate) fn devices(libraries: &Libraries) -> Result<Vec<DeviceInfo>> {
    list(&load(libraries)?)
}

/// Also adopts: HIP has one context for each device, which everything in the process shares.
pub(crate) fn open(
    libraries: &Libraries,
    selector: &DeviceSelector,
    keep_alive: Option<Held>,
) -> Result<Arc<dyn Backend>> {
    let api = load(libraries)?;
    let mut infos = list(&api)?;
    let info = infos.swap_remove(selector.find(KIND, &infos)?);
    let card = Card::open(libraries.sysfs.as_deref(), info.pci);
    let policy = policy::policy(card.gtt_free_bytes().ok());
    Ok(Gpu::backend(Hip { api, device: info.index as c_int, card, policy }, info, keep_alive))
}

fn load(libraries: &Libraries) -> Result<Api> {
    Api::load(libraries.runtime.as_deref()).map_err(|reason| KIND.unavailable(reason))
}

fn list(api: &Api) -> Result<Vec<DeviceInfo>> {
    // SAFETY: the answer goes to an integer.
    match out(0, |count| unsafe { api.hipGetDeviceCount(count) }) {
        Ok(..=0) => Err(KIND.unavailable("no device is visible")),
        Ok(count) => (0..count).map(|device| describe(api, device)).collect(),
        Err(error) => Err(KIND.unavailable(format_args!("no device is visible: {error}"))),
    }
}

fn describe(api: &Api, device: c_int) -> Result<DeviceInfo> {
    let (mut name, mut pci, mut total, mut integrated) = ([0; 256], [0; 32], 0, 0);
    // SAFETY: each answer goes to a place of its type, and each buffer comes with its length.
    let has_address = unsafe {
        api.hipDeviceGetName(name.as_mut_ptr(), name.len() as c_int, device)?;
        api.hipDeviceTotalMem(&mut total, device)?;
        api.hipDeviceGetAttribute(&mut integrated, hipDeviceAttributeIntegrated, device)?;
        api.hipDeviceGetPCIBusId(pci.as_mut_ptr(), pci.len() as c_int, device).is_ok()
    };
    let kind = if integrated == 0 { DeviceKind::Discrete } else { DeviceKind::Integrated };
    let mut info = DeviceInfo::new(KIND.name(), text(&name), kind, total as u64);
    info.index = device as usize;
    info.pci = text(&pci).parse().ok().filter(|_| has_address);
    Ok(info)
}
