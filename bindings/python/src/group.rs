//! `StoreGroup`.

use std::sync::Arc;

use expert_memory::Member;
use hostpin_backends::DeviceName;
use pyo3::{
    exceptions::PyTypeError,
    prelude::*,
    types::{PyDict, PyString, PyTuple},
};
use pythonize::pythonize;

use crate::{
    error::ArgumentError,
    events,
    interpreter::{self, FilePath},
    model::{self, Counts, Model, Number},
    progress,
    settings::{self, Settings, blame},
    slot::Slot,
    store::Store,
};

/// A model's experts over several devices, each with a `Store` for some of the layers.
///
/// Each of `devices` is a name such as `0` or `"hip:1"`, or a `Member`. Unless they say otherwise,
/// each gets a run of layers by its free VRAM. The stores load at the same time, and share
/// `ram_budget` and the limit on pins. The other settings hold for each.
#[pyclass(module = "hostpin", frozen, weakref)]
pub struct StoreGroup {
    group: Arc<Slot<expert_memory::StoreGroup>>,
    /// In the order of the devices.
    stores: Vec<Py<Store>>,
}

/// One of `devices`, before it is opened.
#[derive(Default)]
struct Entry {
    device: DeviceName,
    layers: Option<Vec<u32>>,
    weight: Option<f64>,
    vram_budget: Option<u64>,
    vram_reserve: Option<u64>,
}

impl Entry {
    fn read(given: &Bound<'_, PyAny>) -> PyResult<Self> {
        let mut entry = Self::default();
        let Ok(keywords) = given.cast::<PyDict>() else {
            return entry.set("device", given).map(|()| entry);
        };
        for (name, value) in keywords.iter().filter(|(_, value)| !value.is_none()) {
            let name: &str = name.extract()?;
            entry.set(name, &value).map_err(|error| blame(value.py(), name, error))?;
        }
        Ok(entry)
    }

    fn set(&mut self, name: &str, value: &Bound<'_, PyAny>) -> PyResult<()> {
        match name {
            "device" => self.device = settings::device(value)?,
            "layers" => {
                let layers = interpreter::list(value)?.into_iter().map(|it| it.extract::<Number>());
                self.layers = Some(layers.map(|it| Ok(it?.0)).collect::<PyResult<_>>()?);
            }
            "weight" => self.weight = Some(value.extract()?),
            "vram_budget" => self.vram_budget = Some(settings::size(value)?),
            "vram_reserve" => self.vram_reserve = Some(settings::size(value)?),
            _ => return Err(PyTypeError::new_err("a device has no such setting")),
        }
        Ok(())
    }
}

impl StoreGroup {
    fn call<T: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&expert_memory::StoreGroup) -> expert_memory::Result<T> + Send,
    ) -> PyResult<T> {
        let group = self.group.get()?;
        events::call(py, move || work(&group))
    }
}

#[pymethods]
impl StoreGroup {
    #[new]
    #[pyo3(signature = (model, devices, **settings))]
    fn new(
        py: Python<'_>,
        model: &Bound<'_, PyAny>,
        devices: &Bound<'_, PyAny>,
        settings: Option<&Bound<'_, PyDict>>,
    ) -> PyResult<Self> {
        let model = Model::of(model)?;
        let source = model.get().0.clone();
        let settings = Settings::of_store(settings, source.catalog())?;
        if settings.device.is_some() || devices.is_instance_of::<PyString>() {
            return Err(ArgumentError::new_err(
                "give a group a list of `devices`, and no `device`",
            ));
        }
        let entries = interpreter::list(devices)
            .and_then(|all| all.iter().map(|it| Entry::read(&it)).collect());
        let entries: Vec<Entry> = entries.map_err(|error| blame(py, "devices", error))?;
        let names = Vec::from_iter(entries.iter().map(|entry| entry.device));
        let backends = events::call(py, || Ok(settings.open_backends(&names)?))?;
        let member = |(backend, entry): (_, Entry)| {
            let mut member = Member::new(backend);
            (member.layers, member.weight) = (entry.layers, entry.weight);
            (member.vram_budget, member.vram_reserve) = (entry.vram_budget, entry.vram_reserve);
            member
        };
        let members = Vec::from_iter(backends.into_iter().zip(entries).map(member));

        let loaded = progress::call(py, settings.progress.clone(), |watcher| {
            expert_memory::StoreGroup::load_with_progress(
                &members,
                source,
                &settings.config,
                watcher,
            )
        })?;
        let stores = loaded.stores().to_vec();
        let group = Arc::new(Slot::new(loaded, "a store of the group is closed"));
        let store = |(store, member): (_, Member)| {
            Py::new(
                py,
                Store::of(
                    store,
                    member.backend,
                    &settings.config,
                    model.clone_ref(py),
                    Some(group.clone()),
                ),
            )
        };
        let stores = stores.into_iter().zip(members).map(store).collect::<PyResult<_>>()?;
        Ok(Self { group, stores })
    }

    /// The stores, in the order of the devices.
    #[getter]
    fn stores(&self, py: Python<'_>) -> Vec<Py<Store>> {
        self.stores.iter().map(|store| store.clone_ref(py)).collect()
    }

    /// The store that serves `layer`.
    fn store_of(&self, py: Python<'_>, layer: Number) -> PyResult<Py<Store>> {
        Ok(self.stores[self.call(py, |group| group.position_of(layer.0))?].clone_ref(py))
    }

    /// `Store.end_token` of every store.
    fn end_token(&self, py: Python<'_>) -> PyResult<()> {
        self.call(py, |_| Ok(()))?;
        self.stores.iter().map(|store| store.get().end_token(py)).fold(Ok(()), Result::and)
    }

    /// The sums of the stores' waits.
    fn waits<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        Ok(pythonize(py, &self.call(py, |group| Ok(group.waits()))?)?)
    }

    /// The sums of the stores' counts. A token counts once.
    fn stats<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        Ok(pythonize(py, &self.call(py, |group| Ok(group.stats()))?)?)
    }

    /// The sums over the devices, and under `devices` the layers and the report of each.
    fn report<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        Ok(pythonize(py, &self.call(py, |group| Ok(group.report()))?)?)
    }

    /// The profile of the load plus every use since, by `(layer, expert)`.
    fn profile(&self, py: Python<'_>) -> PyResult<Counts> {
        self.call(py, |group| Ok(model::counts(&group.profile()?)))
    }

    /// Writes the whole model's profile as a table.
    fn save_profile(&self, py: Python<'_>, path: FilePath) -> PyResult<()> {
        self.call(py, |group| group.profile()?.save(path.0))
    }

    /// Closes every store.
    fn close(&self, py: Python<'_>) {
        self.stores.iter().for_each(|store| store.get().close(py));
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, py: Python<'_>, _exception: &Bound<'_, PyTuple>) {
        self.close(py);
    }
}
