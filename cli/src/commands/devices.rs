//! `hostpin devices`.

use std::fmt;

use anyhow::Result;
use hostpin_backends::{BackendKind, DeviceSelector, machine::Machine};
use hostpin_hal::{ChunkPolicy, DeviceInfo, DeviceKind, Error, FreeVram, PcieLink, Route};
use serde::Serialize;

use crate::{
    flags::Target,
    summary,
    terminal::{self, field, size},
};

#[derive(clap::Args)]
#[command(mut_arg("backend", |arg| arg.help("List only this backend; `auto` lists all")))]
#[command(mut_arg("devices", |arg| arg.help("List only this device")))]
pub struct Args {
    #[command(flatten)]
    target: Target,
}

#[derive(Serialize)]
pub struct Devices {
    backends: Vec<Listing>,
}

#[derive(Serialize)]
struct Listing {
    name: &'static str,
    available: bool,
    reason: Option<String>,
    devices: Vec<Device>,
}

#[derive(Serialize)]
struct Device {
    #[serde(flatten)]
    info: DeviceInfo,
    #[serde(flatten)]
    state: State,
}

/// One device that fails to open does not hide the others.
#[derive(Serialize)]
#[serde(untagged)]
enum State {
    Open { policy: ChunkPolicy, vram: FreeVram, link: Option<Link>, warnings: Vec<String> },
    Failed { error: String },
}

#[derive(Serialize)]
struct Link {
    #[serde(flatten)]
    pcie: PcieLink,
    bytes_per_second: u64,
}

pub fn run(Args { target }: &Args) -> Result<Devices> {
    let (machine, only) = (target.machine()?, target.devices.last());
    let list = |kind: BackendKind| {
        let mut found = hostpin_backends::devices(kind)?;
        if let Some(only) = only {
            found = vec![hostpin_backends::open(kind, &only.device)?.info().clone()];
        }
        Ok(found.into_iter().map(|info| examine(kind, info, machine.as_ref())).collect())
    };
    let listing = |kind: BackendKind, listed: Result<Vec<Device>, Error>| {
        let (devices, reason) = match listed {
            Ok(devices) => (devices, None),
            Err(Error::Unavailable { reason, .. }) => (Vec::new(), Some(reason)),
            Err(error) => (Vec::new(), Some(error.to_string())),
        };
        Listing { name: kind.name(), available: reason.is_none(), reason, devices }
    };
    let backends = match only.and_then(|it| it.backend).or(target.backend.0) {
        Some(kind) => vec![listing(kind, Ok(list(kind)?))],
        None => BackendKind::ALL.iter().map(|&kind| listing(kind, list(kind))).collect(),
    };
    Ok(Devices { backends })
}

fn examine(kind: BackendKind, info: DeviceInfo, machine: Option<&Machine>) -> Device {
    let opened = hostpin_backends::open(kind, &DeviceSelector::Index(info.index)).and_then(|it| {
        let backend = machine.iter().fold(it, |backend, machine| machine.lay_over(backend));
        // Measuring VRAM gives the card work, which may wake its link.
        let (vram, link) = (backend.free_vram()?, backend.link());
        let narrow = link.filter(PcieLink::is_narrow);
        let warnings = Vec::from_iter(narrow.map(|link| warn_of_narrow(backend.info(), link)));
        let link = link.map(|pcie| Link { pcie, bytes_per_second: pcie.bytes_per_second() });
        let state = State::Open { policy: backend.policy(), vram, link, warnings };
        Ok(Device { info: backend.info().clone(), state })
    });
    opened
        .unwrap_or_else(|error| Device { info, state: State::Failed { error: error.to_string() } })
}

/// Shows the warning, and returns it as JSON has it.
fn warn_of_narrow(device: &DeviceInfo, link: PcieLink) -> String {
    let (DeviceInfo { name, backend, index, .. }, card) = (device, link.of_card());
    let message = format!(
        "{name} ({backend} {index}) gets only {} of its {} PCIe lanes, so experts reach it at up \
         to {} where the card could take {}.",
        link.lanes,
        card.lanes,
        rate(link),
        rate(card)
    );
    let remedy = "Put the card in the x16 slot nearest the processor, with no riser. The \
                  mainboard's manual says which slots and M.2 drives share lanes. A laptop or an \
                  external enclosure has no more to give.";
    terminal::warn_of(&message, remedy);
    format!("{message} {remedy}")
}

fn rate(link: PcieLink) -> String {
    format!("{:.1} GB/s", link.bytes_per_second() as f64 / 1e9)
}

/// How RAM comes to be pinned.
pub fn describe_route(route: Route) -> &'static str {
    match route {
        Route::Register => "hostpin fills RAM, then the driver pins it (--route register)",
        _ => "the driver allocates pinned RAM (--route allocate)",
    }
}

/// A device on one line.
pub fn describe(device: &DeviceInfo) -> String {
    let DeviceInfo { backend, index, name, .. } = device;
    let pci = device.pci.map(|pci| format!(" at {pci}")).unwrap_or_default();
    let kind = if device.kind == DeviceKind::Integrated { ", integrated" } else { "" };
    format!("{name} ({backend} {index}{pci}{kind}, {})", size(device.total_bytes))
}

impl fmt::Display for Devices {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        for (number, Listing { name, reason, devices, .. }) in self.backends.iter().enumerate() {
            let gap = if number == 0 { "" } else { "\n" };
            writeln!(f, "{gap}{}", console::style(name).bold().underlined())?;
            if let Some(reason) = reason {
                field(f, "", format!("unavailable: {reason}"))?;
            }
            for device in devices {
                device.fmt(f)?;
            }
        }
        Ok(())
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        field(f, "  Device", describe(&self.info))?;
        let (policy, vram, link) = match &self.state {
            State::Open { policy, vram, link, .. } => (policy, vram, link),
            State::Failed { error } => return field(f, "  Failed", error),
        };
        let free = summary::free_vram(vram.runtime_free_bytes, vram.card_free_bytes);
        let why = vram.card_missing.as_ref().map(|why| format!(" ({why})")).unwrap_or_default();
        field(f, "  Free", free + &why)?;
        match link {
            Some(link) => link.fmt(f)?,
            None => field(f, "  Link", "unknown")?,
        }
        let [min, max, reserve] = [policy.min_chunk, policy.max_chunk, policy.reserve].map(size);
        let total = policy.max_total.map(|most| format!(", at most {} in all", size(most)));
        let total = total.unwrap_or_default();
        field(
            f,
            "  Pinning",
            format!("chunks of {min} to {max}{total}, leaving {reserve} for the engine"),
        )?;
        field(f, "", describe_route(policy.route))
    }
}

impl fmt::Display for Link {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (link, card) = (self.pcie, self.pcie.of_card());
        field(f, "  Link", format!("{link}, at most {}", rate(link)))?;
        if card.bytes_per_second() > link.bytes_per_second() {
            field(f, "", format!("the card itself can do {card}"))?;
        }
        let Some(lanes) = link.idle_lanes else { return Ok(()) };
        field(f, "", format!("x{lanes} while idle; if it stays so under load, check the slot"))
    }
}
