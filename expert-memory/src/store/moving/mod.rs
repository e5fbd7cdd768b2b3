//! Making the copies that the placement calls for, and telling it when they are over.

mod copier;
mod copies;
mod courier;
mod crew;
mod fill;
mod keeper;
mod mover;
mod rebuilding;
mod resizing;
mod retirement;
mod stager;
mod waves;

pub(super) use self::{
    copier::Copier,
    courier::Courier,
    crew::{Crew, Job, Outcome},
    fill::{rejoin, split},
    keeper::Keeper,
    mover::{Mover, Token},
    resizing::{deficit, room},
    retirement::Retirement,
    stager::Stager,
};
