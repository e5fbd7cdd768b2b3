//! Making the copies that the placement calls for, and telling it when they are over.

mod copier;
mod copies;
mod crew;
mod keeper;
mod mover;
mod rebuilding;
mod resizing;
mod retirement;
mod stager;

pub(super) use self::{
    copier::Copier,
    crew::{Crew, Job, Outcome},
    keeper::Keeper,
    mover::{Mover, Token},
    resizing::{deficit, room},
    retirement::Retirement,
    stager::Stager,
};
