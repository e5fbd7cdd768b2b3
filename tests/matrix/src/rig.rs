//! Opening one row's backend: on the emulated library, on a real GPU, or with no driver.

use std::{
    env::{
        self,
        consts::{DLL_PREFIX, DLL_SUFFIX},
    },
    ffi::{CStr, OsStr},
    fs, mem,
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Result, ensure};
use hostpin_backends::{BackendKind, DeviceSelector, Libraries, machine::Machine, sim::Sim};
use hostpin_hal::Backend;
use tempfile::TempDir;

use crate::Options;

/// The emulated device comes after a decoy, so that using the default device is caught.
pub const ORDINAL: usize = 1;

pub struct Rig<'a> {
    pub options: &'a Options,
    pub kind: BackendKind,
    pub hardware: bool,
    pub folder: TempDir,
    /// The emulated library, or a changed copy of it.
    pub library: PathBuf,
    /// A real loader in front of the library.
    pub loader: Option<PathBuf>,
    /// Whether the row leaks on purpose.
    pub leaks: bool,
    machine: Option<Machine>,
    sim: Arc<Sim>,
}

/// Configures a library that is not loaded yet.
pub fn set(variable: &str, value: impl AsRef<OsStr>) {
    // SAFETY: the only other thread so far is the watchdog, which sleeps.
    unsafe { env::set_var(variable, value) }
}

impl<'a> Rig<'a> {
    pub fn new(options: &'a Options, kind: BackendKind, hardware: bool) -> Result<Self> {
        let library = format!("{DLL_PREFIX}hostpin_emulated{DLL_SUFFIX}");
        let library = env::current_exe()?.with_file_name(library);
        let folder = tempfile::tempdir()?;
        set("HOSTPIN_EMULATED_DEVICE", ORDINAL.to_string());
        if cfg!(unix) {
            set("HOSTPIN_EMULATED_SYSFS", folder.path());
        }
        let (loader, machine, sim) = (None, None, Sim::new());
        Ok(Self { options, kind, hardware, folder, library, loader, leaks: false, machine, sim })
    }

    pub fn is_emulated(&self) -> bool {
        self.kind.is_gpu() && !self.hardware
    }

    /// Gives later backends a machine's limits. An emulated library applies them itself, so that
    /// its backend meets them as a vendor's codes and keeps its own policy.
    pub fn limit(&mut self, name_or_path: impl AsRef<Path>) -> Result<()> {
        set("HOSTPIN_EMULATED_MACHINE", name_or_path.as_ref());
        self.machine = Some(Machine::open(name_or_path)?).filter(|_| !self.is_emulated());
        Ok(())
    }

    pub fn libraries(&self) -> Libraries {
        let runtime = self.loader.as_ref().unwrap_or(&self.library);
        // SAFETY: these are the emulated library, and vendors' own.
        unsafe { Libraries::default().runtime(runtime).nvml(&self.library) }
            .sysfs(self.folder.path())
    }

    pub fn open(&self) -> Result<Arc<dyn Backend>> {
        let backend = match self.kind {
            BackendKind::Sim => self.sim.clone(),
            _ if self.is_emulated() => {
                self.libraries().open(self.kind, &DeviceSelector::Index(ORDINAL))?
            }
            _ => hostpin_backends::open(self.kind, &DeviceSelector::default())?,
        };
        Ok(self.machine.iter().fold(backend, |backend, machine| machine.lay_over(backend)))
    }

    /// From now on, uses a copy of the library that lacks `symbol`.
    pub fn hide(&mut self, symbol: &str) -> Result<()> {
        let (mut bytes, name) = (fs::read(&self.library)?, format!("\0{symbol}\0"));
        // Every occurrence, since the linker may put a string of the same text before the export's.
        let windows = bytes.windows(name.len()).enumerate();
        let found: Vec<_> =
            windows.filter(|(_, it)| *it == name.as_bytes()).map(|it| it.0).collect();
        ensure!(!found.is_empty(), "{symbol} is not exported");
        // Changing the last letter leaves the export table's order as good as it was.
        found.into_iter().for_each(|at| bytes[at + symbol.len()] += 1);
        self.library = self.folder.path().join(format!("without-{symbol}{DLL_SUFFIX}"));
        Ok(fs::write(&self.library, bytes)?)
    }

    /// Calls a function of the library, which must answer 0.
    ///
    /// # Safety
    ///
    /// The function takes at most four integers or pointers, and these are valid for it.
    pub unsafe fn call(&self, function: &str, arguments: &[usize]) -> Result<()> {
        let [a, b, c, d] = [0, 1, 2, 3].map(|index| arguments.get(index).copied().unwrap_or(0));
        // SAFETY: the caller's promise. In both platforms' conventions, unused arguments are harmless.
        let code = unsafe {
            let library = mem::ManuallyDrop::new(libloading::Library::new(&self.library)?);
            library.get::<unsafe extern "C" fn(usize, usize, usize, usize) -> u32>(function)?(
                a, b, c, d,
            )
        };
        ensure!(code == 0, "{function} returned {code:#x}");
        Ok(())
    }

    /// Fails if the contract was broken or anything is still allocated.
    pub fn verdict(&self) -> Result<()> {
        let (violations, live) = (self.sim.violations(), self.sim.live());
        ensure!(violations.is_empty() && live.is_empty(), "{violations:?}, leaked {live:x?}");
        if self.is_emulated() {
            let mut text = [0_u8; 1024];
            // SAFETY: the buffer comes with its length.
            unsafe { self.call("emulatedVerdict", &[text.as_mut_ptr() as usize, text.len()]) }?;
            let text = CStr::from_bytes_until_nul(&text)?.to_string_lossy();
            let excused =
                |finding: &str| finding.is_empty() || self.leaks && finding.starts_with("leaked");
            ensure!(text.split("; ").all(excused), "{text}");
        }
        Ok(())
    }
}
