//! What llama.cpp has been told, by flags, by their variables or in `config.ini`.

use std::{
    env,
    ffi::{OsStr, OsString},
};

use crate::config_ini;

/// How the program is started. ggml tells a plug-in nothing of a model's settings.
pub struct CommandLine {
    arguments: Vec<OsString>,
    variables: Vec<(OsString, OsString)>,
    config: Vec<(String, String)>,
}

impl CommandLine {
    /// The reason for no store with [`reads_unmapped`](Self::reads_unmapped).
    pub const NEEDS_MAPPING: &str =
        "the store needs a mapped model. Leave `-lm none` or --no-mmap out";

    /// This process's. It may be a program that embeds llama.cpp, and so reads no `config.ini`.
    pub fn of_process() -> Self {
        Self::new(env::args_os().skip(1).collect(), env::vars_os().collect())
    }

    /// That of one of llama.cpp's programs, which this process is about to start.
    pub fn of_program(arguments: &[OsString]) -> Self {
        Self { config: config_ini::read(), ..Self::new(arguments.into(), env::vars_os().collect()) }
    }

    pub(crate) fn new(arguments: Vec<OsString>, variables: Vec<(OsString, OsString)>) -> Self {
        Self { arguments, variables, config: Vec::new() }
    }

    /// Whether llama.cpp was asked to lock the model in RAM.
    pub fn locks(&self) -> bool {
        self.is_on(&["--mlock"], "LLAMA_ARG_MLOCK")
            || self.load_mode().is_some_and(|mode| mode.contains("mlock"))
    }

    /// Whether llama.cpp was asked to read the model into its buffers, in place of mapping it.
    pub fn reads_unmapped(&self) -> bool {
        self.is_on(&["--no-mmap"], "LLAMA_ARG_NO_MMAP")
            || self.is_off(&["-mmp"], "LLAMA_ARG_MMAP")
            || self.load_mode().is_some_and(|mode| mode != "auto" && !mode.contains("mmap"))
    }

    fn load_mode(&self) -> Option<&str> {
        self.text(&["-lm", "--load-mode"], "LLAMA_ARG_LOAD_MODE")
    }

    /// Why no plug-in may be among ggml's devices.
    pub fn objection_to_plugin(&self) -> Option<&'static str> {
        let modes = self.text(&["-sm", "--split-mode"], "LLAMA_ARG_SPLIT_MODE")?;
        let splits_tensors = modes.split(',').any(|mode| mode == "tensor");
        splits_tensors.then_some("--split-mode tensor needs every device to compute")
    }

    /// Why one of llama.cpp's settings is better off without pins, with ggml's `backend`.
    pub(crate) fn objection_to_pins(&self, backend: &str) -> Option<&'static str> {
        if self.is_on(&["--no-host"], "LLAMA_ARG_NO_HOST") {
            return Some("--no-host asks for the CPU's own layout of the experts");
        }
        if self.is_on(&["--numa"], "LLAMA_ARG_NUMA") {
            return Some(
                "--numa places each page where the CPU uses it, which pinning would prevent. \
                 Set HOSTPIN_BACKEND to pin all the same",
            );
        }
        match backend {
            "Vulkan" => None,
            // With this setting, SYCL's host buffers are ordinary memory.
            "SYCL" => (self.variable("GGML_SYCL_ENABLE_HOST_PINNED_MEM") == Some("0"))
                .then_some("GGML_SYCL_ENABLE_HOST_PINNED_MEM=0 turns pinned memory off"),
            _ => (self.is_on(&[], "GGML_CUDA_NO_PINNED"))
                .then_some("GGML_CUDA_NO_PINNED turns pinned memory off"),
        }
    }

    /// Why one of llama.cpp's settings rules the store out.
    pub fn objection_to_store(&self) -> Option<&'static str> {
        if self.is_on(&["--moe-cache-mib"], "LLAMA_ARG_MOE_CACHE_MIB") {
            Some("--moe-cache-mib asks for llama.cpp's own cache. The plug-in's is faster")
        } else if self.is_on(&["--no-op-offload", "-nopo"], "") {
            Some("--no-op-offload asks for the CPU to multiply by the experts")
        } else if self.locks() {
            Some("mlock would keep a second copy of the experts in RAM")
        } else {
            // The graph would be cut between the fork of those streams and their join.
            self.is_on(&[], "GGML_CUDA_GRAPH_OPT")
                .then_some("GGML_CUDA_GRAPH_OPT runs several streams")
        }
    }

    /// Whether an override, as in `-ot exps=HOSTPIN`, needs our buffer type by its name.
    pub fn names_our_buffers(&self) -> bool {
        let values = self.arguments.iter().filter_map(|word| word.to_str());
        values.chain(self.variable("LLAMA_ARG_OVERRIDE_TENSOR")).any(|it| it.contains("=HOSTPIN"))
    }

    pub fn allows_graphs(&self) -> bool {
        self.variables.iter().all(|(name, _)| name != "GGML_CUDA_DISABLE_GRAPHS")
    }

    /// Whether one of `flags` is among the arguments.
    pub fn has(&self, flags: &[&str]) -> bool {
        self.position(flags).is_some()
    }

    fn position(&self, flags: &[&str]) -> Option<usize> {
        let is_flag =
            |word: &OsString| flags.contains(&word.to_string_lossy().replace('_', "-").as_str());
        self.arguments.iter().rposition(is_flag)
    }

    /// The word after the last use of a flag, which is empty at the end of the line, or else the
    /// variable that stands for the flag, or else its setting in `config.ini`.
    pub fn value(&self, flags: &[&str], variable: &str) -> Option<&OsStr> {
        if let Some(at) = self.position(flags) {
            return Some(self.arguments.get(at + 1).map_or(OsStr::new(""), OsString::as_os_str));
        }
        let is_key =
            |key: &str| key == variable || flags.iter().any(|it| it.trim_start_matches('-') == key);
        let configured = || self.config.iter().rfind(|it| is_key(&it.0)).map(|it| it.1.as_ref());
        let set = self.variables.iter().find(|(name, value)| name == variable && !value.is_empty());
        set.map(|(_, value)| value.as_os_str()).or_else(configured)
    }

    /// A [`value`](Self::value) that is no path.
    pub fn text(&self, flags: &[&str], variable: &str) -> Option<&str> {
        self.value(flags, variable).map(|value| value.to_str().unwrap_or_default().trim())
    }

    /// A switch has a value as a variable, in `config.ini` and in `llama-bench`.
    pub fn is_on(&self, flags: &[&str], variable: &str) -> bool {
        self.value(flags, variable).is_some() && !self.is_off(flags, variable)
    }

    pub fn is_off(&self, flags: &[&str], variable: &str) -> bool {
        matches!(self.text(flags, variable), Some("0" | "false" | "off" | "disabled"))
    }

    pub(crate) fn variable(&self, name: &str) -> Option<&str> {
        self.text(&[], name).filter(|value| !value.is_empty())
    }
}
