//! Models, profiles and traces, read from files that these tests write.

#![allow(clippy::unwrap_used, reason = "helpers of tests")]

mod changes;
mod contradictions;
mod damage;
#[cfg(unix)]
mod descriptors;
mod downloaders;
mod drafts;
mod folders;
mod gguf;
#[cfg(target_os = "linux")]
mod hidden_writes;
mod outlines;
mod partial;
mod preallocated;
mod profiles;
mod published;
#[cfg(target_os = "linux")]
mod read_counts;
mod reads;
mod safetensors;
mod saves;
mod scene;
mod structure;
mod support;
mod synthetic;
mod traces;
