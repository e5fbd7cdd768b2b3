//! Making the copies that the placement calls for, and telling it when they are over.

mod copier;
mod copies;
mod courier;
mod crew;
mod disk;
mod fill;
mod job;
mod keeper;
mod mover;
mod read;
mod rebuilding;
mod resizing;
mod retirement;
mod split;
mod stager;
mod waves;

pub(super) use self::{
    copier::Copier,
    courier::Courier,
    crew::{Crew, read_size},
    job::{Job, Outcome},
    keeper::Keeper,
    mover::{Mover, Token},
    read::{Buffers, Read},
    resizing::{deficit, room},
    retirement::Retirement,
    split::{rejoin, split},
    stager::Stager,
};
