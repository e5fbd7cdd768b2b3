//! Whether pins or the store help this llama.cpp, and on which GPU.

use std::{str::FromStr, sync::Arc};

use hostpin_backends::{
    BackendKind, DeviceSelector,
    host::Host,
    machine::{Machine, parse_size},
};
use hostpin_hal::{Backend, DeviceInfo, DeviceKind};

use crate::CommandLine;

/// One of ggml's GPUs.
#[derive(Clone, Debug, PartialEq)]
pub struct Gpu {
    /// Such as `CUDA0`, which ends in the runtime's number for it.
    pub name: String,
    /// Such as `CUDA`, `ROCm` or `Vulkan`.
    pub backend: String,
    pub integrated: bool,
}

/// Who pins.
#[derive(Clone, Debug, PartialEq)]
pub enum Choice {
    /// The GPU's driver, on which a store can run too.
    Driver(Box<Target>),
    /// ggml's backend for `gpu`, which recognises only memory that it has pinned itself.
    HostBuffers { gpu: Gpu, mode: Mode, ram_budget: Option<u64> },
}

/// Where to pin, and how much.
#[derive(Clone, Debug, PartialEq)]
pub struct Target {
    pub kind: BackendKind,
    pub device: DeviceSelector,
    machine: Option<Machine>,
    pub mode: Mode,
    pub ram_budget: Option<u64>,
    pub vram_budget: Option<u64>,
    pub vram_reserve: Option<u64>,
    /// Whether the cache is to have the VRAM that a context does not use.
    pub is_elastic: bool,
}

/// `HOSTPIN_MODE`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mode {
    Auto,
    Store,
    Pins,
}

impl FromStr for Mode {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.to_ascii_lowercase().as_str() {
            "store" => Ok(Self::Store),
            "pins" => Ok(Self::Pins),
            _ => Err(format!("{text:?} is not auto, store or pins")),
        }
    }
}

impl CommandLine {
    /// One of our settings, unless it is missing or `auto`.
    fn setting<T, E: ToString>(
        &self,
        name: &str,
        parse: impl FnOnce(&str) -> Result<T, E>,
    ) -> Result<Option<T>, String> {
        let text = self.variable(name).filter(|text| !text.eq_ignore_ascii_case("auto"));
        text.map(parse)
            .transpose()
            .map_err(|error| format!("{name} is wrong: {}", error.to_string()))
    }

    /// The GPUs that `--device` and `--split-mode none` leave, in llama.cpp's order. Another program's
    /// `--device`, whose values name none of them, leaves all.
    pub fn selected<'a>(&self, gpus: &'a [Gpu]) -> Vec<&'a Gpu> {
        let list = self.text(&["-dev", "--device"], "LLAMA_ARG_DEVICE").unwrap_or_default();
        let named = |name: &str| gpus.iter().find(|gpu| gpu.name.eq_ignore_ascii_case(name.trim()));
        let selected: Vec<_> = list.split([',', '/']).filter_map(named).collect();
        let selected =
            if selected.is_empty() && list != "none" { gpus.iter().collect() } else { selected };
        if self.text(&["-sm", "--split-mode"], "LLAMA_ARG_SPLIT_MODE") != Some("none") {
            return selected;
        }
        let main = self.text(&["-mg", "--main-gpu"], "LLAMA_ARG_MAIN_GPU");
        let main = main.and_then(|number| number.parse().ok()).unwrap_or(0_usize);
        selected.get(main).copied().into_iter().collect()
    }
}

/// Where to pin, or why to stand aside.
///
/// Experts that the plug-in takes cannot use the CPU's repacked buffers or another GPU backend's
/// own pinned ones. So the plug-in takes them only where pins are sure to help.
pub fn choose(command_line: &CommandLine, gpus: &[Gpu]) -> Result<Choice, String> {
    let named = command_line.setting("HOSTPIN_BACKEND", str::parse::<BackendKind>)?;
    let machine = command_line.setting("HOSTPIN_MACHINE", |name| Machine::open(name))?;
    let ram_budget = command_line.setting("HOSTPIN_RAM_BUDGET", parse_size)?;
    let vram_budget = command_line.setting("HOSTPIN_VRAM_BUDGET", parse_size)?;
    let vram_reserve = command_line.setting("HOSTPIN_VRAM_RESERVE", parse_size)?;
    let mode = command_line.setting("HOSTPIN_MODE", str::parse)?.unwrap_or(Mode::Auto);
    let is_elastic = command_line.setting("HOSTPIN_ELASTIC", parse_switch)?;
    let gpus = command_line.selected(gpus);
    let (kind, gpu) = match named {
        Some(kind) => (kind, gpus.into_iter().find(|gpu| pinning_backend(gpu) == Ok(kind))),
        None => {
            let gpu = gpus.iter().find(|gpu| pinning_backend(gpu).is_ok());
            let gpu = gpu.or(gpus.iter().find(|gpu| gpu.has_host_buffers())).or(gpus.first());
            let gpu = gpu.ok_or("llama.cpp is using no GPU, so no expert crosses to one")?;
            let kind = (!gpu.has_host_buffers()).then(|| pinning_backend(gpu)).transpose()?;
            if let Some(objection) = command_line.objection_to_pins(&gpu.backend) {
                return Err(objection.into());
            }
            let Some(kind) = kind else {
                if machine.is_some() {
                    return Err("HOSTPIN_MACHINE needs a build for CUDA or HIP".into());
                }
                return Ok(Choice::HostBuffers { gpu: (*gpu).clone(), mode, ram_budget });
            };
            (kind, Some(*gpu))
        }
    };
    let device = gpu.map_or(DeviceSelector::Index(0), Gpu::selector);
    let is_elastic = is_elastic.unwrap_or(kind != BackendKind::Host);
    let target =
        Target { kind, device, machine, mode, ram_budget, vram_budget, vram_reserve, is_elastic };
    Ok(Choice::Driver(Box::new(target)))
}

fn parse_switch(text: &str) -> Result<bool, String> {
    match text.to_ascii_lowercase().as_str() {
        "on" | "1" | "true" => Ok(true),
        "off" | "0" | "false" => Ok(false),
        _ => Err(format!("{text:?} is not auto, on or off")),
    }
}

/// The backend whose pins `gpu` would use, or why there is none.
pub fn pinning_backend(gpu: &Gpu) -> Result<BackendKind, String> {
    let Gpu { name, backend, .. } = gpu;
    if gpu.integrated {
        return Err(format!("{name} shares the host's RAM, so no expert has to cross to it"));
    }
    match backend.as_str() {
        "CUDA" => Ok(BackendKind::Cuda),
        "ROCm" => Ok(BackendKind::Hip),
        _ => Err(format!(
            "llama.cpp's {backend} backend uses only memory that it has pinned itself. \
             Try `-lm none`"
        )),
    }
}

impl Choice {
    pub fn ram_budget(&self) -> Option<u64> {
        match self {
            Self::Driver(target) => target.ram_budget,
            Self::HostBuffers { ram_budget, .. } => *ram_budget,
        }
    }
}

impl Gpu {
    /// How ggml knows `device`, if that is one of CUDA or HIP.
    pub fn of(device: &DeviceInfo) -> Option<Self> {
        let backend = match device.backend {
            "cuda" => "CUDA",
            "hip" => "ROCm",
            _ => return None,
        };
        let (name, integrated) =
            (format!("{backend}{}", device.index), device.kind != DeviceKind::Discrete);
        Some(Self { name, backend: backend.into(), integrated })
    }

    /// Whether it gains from experts in its backend's own host buffers.
    fn has_host_buffers(&self) -> bool {
        !self.integrated && matches!(self.backend.as_str(), "Vulkan" | "SYCL")
    }

    pub fn selector(&self) -> DeviceSelector {
        let number = self.name.strip_prefix(&self.backend).and_then(|it| it.parse().ok());
        DeviceSelector::Index(number.unwrap_or(0))
    }
}

impl Target {
    pub fn open(&self) -> hostpin_hal::Result<Arc<dyn Backend>> {
        let backend = match self.kind {
            BackendKind::Host if self.is_elastic => Host::with_pages(),
            kind => hostpin_backends::open(kind, &self.device)?,
        };
        Ok(self.machine.iter().fold(backend, |backend, machine| machine.lay_over(backend)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Chooses for a shell line of variables and arguments. A star marks an integrated GPU.
    fn choose_for(line: &str, names: &[&str]) -> Result<Choice, String> {
        let (variables, arguments): (Vec<_>, Vec<_>) =
            line.split(' ').partition(|it| it.contains('='));
        let pair = |word: &str| word.split_once('=').map(|(a, b)| (a.into(), b.into()));
        let command_line = CommandLine::new(
            arguments.into_iter().map(Into::into).collect(),
            variables.into_iter().filter_map(pair).collect(),
        );
        let gpu = |name: &&str| Gpu {
            name: name.to_string(),
            backend: name.trim_end_matches(|c: char| !c.is_alphabetic()).into(),
            integrated: name.ends_with('*'),
        };
        choose(&command_line, &names.iter().map(gpu).collect::<Vec<_>>())
    }

    #[test]
    fn the_first_selected_gpu_that_gains_is_chosen() {
        for (line, gpus, expected) in [
            ("-cmoe", &["CUDA0", "CUDA1"][..], "cuda 0"),
            ("-dev cuda1,CUDA0", &["CUDA0", "CUDA1"], "cuda 1"),
            ("-sm none -mg 1", &["CUDA0", "CUDA1"], "cuda 1"),
            ("LLAMA_ARG_DEVICE=CUDA1", &["CUDA0", "CUDA1"], "cuda 1"),
            ("-cmoe", &["ROCm0*", "Vulkan0", "ROCm1"], "hip 1"),
            ("--device cuda:0 --no-host 0", &["CUDA0"], "cuda 0"),
            ("HOSTPIN_BACKEND=Auto HOSTPIN_MACHINE=", &["CUDA0"], "cuda 0"),
            ("HOSTPIN_BACKEND=HIP", &["CUDA0", "ROCm0"], "hip 0"),
            ("HOSTPIN_BACKEND=sim --no-host", &[], "sim 0"),
            ("GGML_CUDA_NO_PINNED=1", &["Vulkan0"], "Vulkan0"),
            ("-cmoe", &["SYCL0*", "SYCL1"], "SYCL1"),
            ("--device Vulkan0", &["CUDA0", "Vulkan0"], "Vulkan0"),
        ] {
            let chosen = match choose_for(line, gpus).unwrap() {
                Choice::Driver(target) => format!("{} {}", target.kind, target.device),
                Choice::HostBuffers { gpu, .. } => gpu.name,
            };
            assert_eq!(chosen, expected, "{line}");
        }
    }

    #[test]
    fn it_stands_aside_with_the_reason_where_pins_cannot_help() {
        for (line, gpus, reason) in [
            ("-cmoe", &[][..], "using no GPU"),
            ("-dev none", &["CUDA0"], "using no GPU"),
            ("-cmoe", &["MUSA0"], "MUSA backend uses only"),
            ("-cmoe", &["Vulkan0*"], "shares the host's RAM"),
            ("GGML_SYCL_ENABLE_HOST_PINNED_MEM=0", &["SYCL0"], "turns pinned memory off"),
            ("HOSTPIN_MACHINE=wsl2", &["Vulkan0"], "HOSTPIN_MACHINE needs"),
            ("-cmoe", &["CUDA0*"], "shares the host's RAM"),
            ("GGML_CUDA_NO_PINNED=1", &["CUDA0"], "GGML_CUDA_NO_PINNED"),
            ("--numa distribute", &["CUDA0"], "--numa"),
            ("--no_host -cmoe", &["CUDA0"], "--no-host"),
            ("HOSTPIN_BACKEND=metal", &["CUDA0"], "\"metal\" is not one of the backends"),
            ("HOSTPIN_MACHINE=wsl3", &["CUDA0"], "HOSTPIN_MACHINE is wrong: wsl3: no such file"),
            ("HOSTPIN_MODE=cache", &["CUDA0"], "\"cache\" is not auto, store or pins"),
            ("HOSTPIN_ELASTIC=kv", &["CUDA0"], "\"kv\" is not auto, on or off"),
            ("HOSTPIN_RAM_BUDGET=lots", &["CUDA0"], "HOSTPIN_RAM_BUDGET is wrong: \"lots\" is not"),
        ] {
            let refusal = choose_for(line, gpus).unwrap_err();
            assert!(refusal.contains(reason), "{line}: {refusal}");
        }
    }

    #[test]
    fn settings_are_read_as_the_commands_flags_are() {
        let chosen = choose_for("HOSTPIN_RAM_BUDGET=1.5g HOSTPIN_MACHINE=WSL2", &["CUDA0"]);
        let Ok(Choice::Driver(target)) = chosen else { panic!("{chosen:?}") };
        assert_eq!(target.ram_budget, Some(1536 << 20));
        assert_eq!(target.machine.unwrap().name(), "wsl2");
    }
}
