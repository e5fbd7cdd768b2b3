//! The errors that both ways of resolving share.

use crate::{Error, ExpertId, Result, WarningKind, store::cache::Cache};

/// The expert that an engine's `id` names, if any could have that number.
pub(super) fn expert_id(layer: u32, id: i64) -> Result<ExpertId> {
    let unknown = |_| Error::Invalid(format!("there is no expert {id} of layer {layer} here"));
    u32::try_from(id).map(|expert| ExpertId::new(layer, expert)).map_err(unknown)
}

/// A swap, a refill or a write-back that fails makes no step wrong, unless the device is lost.
pub(super) fn warn_unless_lost(cache: &Cache, upkeep: Result<()>) -> Result<()> {
    let Some(error) = upkeep.as_ref().err().filter(|error| !error.is_device_lost()) else {
        return upkeep;
    };
    let message = format!("The cache could not change its experts between two tokens: {error}.");
    cache.engine.updates.warn(WarningKind::NotAdapting, message, "It keeps trying.");
    Ok(())
}
