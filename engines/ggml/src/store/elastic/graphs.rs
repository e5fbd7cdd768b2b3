//! The bytes of elastic buffers that a graph will touch.
//!
//! Those are its operands and results, but for `SET_ROWS`: that names all of a layer's keys or values,
//! and writes the rows that an input lists.

use std::{collections::VecDeque, ptr, sync::Arc};

use anyhow::{Result, ensure};
use parking_lot::Mutex;

use super::{
    buffer::{self, Buffer},
    pages::Pages,
    shifts,
    spans::{self, Span},
};
use crate::{
    ggml::{Ptr, sys::*},
    say,
    store::{
        Gpu,
        pieces::{Graph, sources},
    },
};

/// Enough for the graphs of a few contexts, each in a few splits.
const KEPT: usize = 32;

/// By the `uid` of the graph, which stays the same while ggml reuses it. The newest is first.
static FOOTPRINTS: Mutex<VecDeque<(u64, Arc<Footprint>)>> = Mutex::new(VecDeque::new());

#[derive(Default)]
struct Footprint {
    buffers: Vec<(Arc<Buffer>, Vec<Span>)>,
    row_writes: Vec<RowWrites>,
    /// A batch adds its rows to the KV cache, and a shift adds none.
    sets_rows: bool,
}

/// The `SET_ROWS` of one list of rows into one buffer.
struct RowWrites {
    list: Ptr<ggml_tensor>,
    buffer: Arc<Buffer>,
    row_bytes: u64,
    /// All of each tensor that is written.
    targets: Vec<Span>,
}

/// Commits all that `graph` will touch, and gives up what has long been idle.
pub fn prepare(gpu: &Gpu, graph: Graph) -> Result<()> {
    let footprint = footprint_of(gpu, graph)?;
    if footprint.sets_rows {
        shifts::check(graph.backend)?;
        footprint.commit(gpu, graph)?;
    } else {
        footprint.commit(gpu, graph).inspect_err(|_| shifts::note_failure(graph.backend))?;
    }
    for (buffer, spans) in &footprint.buffers {
        if let Some(Err(error)) = buffer.with_pages(|pages| pages.count_graph(spans)) {
            say::warning(format_args!("A context keeps VRAM that it does not use: {error:#}."));
        }
    }
    Ok(())
}

fn footprint_of(gpu: &Gpu, graph: Graph) -> Result<Arc<Footprint>> {
    let uid = graph.raw.uid;
    if let Some((_, known)) = FOOTPRINTS.lock().iter().find(|it| uid != 0 && it.0 == uid) {
        return Ok(known.clone());
    }
    let footprint = Arc::new(Footprint::new(gpu, graph)?);
    let mut footprints = FOOTPRINTS.lock();
    footprints.truncate(KEPT - 1);
    footprints.push_front((uid, footprint.clone()));
    Ok(footprint)
}

impl Footprint {
    fn new(gpu: &Gpu, graph: Graph) -> Result<Self> {
        let (all, mut row_writes) = (buffer::all(), Vec::new());
        let mut spans: Vec<Option<Vec<Span>>> = vec![None; all.len()];
        let home = |tensor: &ggml_tensor| {
            let address = tensor.data.addr() as u64;
            let position = all.iter().position(|(addresses, _)| addresses.contains(&address));
            let is_stray = position.is_none() && all.iter().any(|(_, it)| it.is(tensor.buffer));
            ensure!(
                !is_stray || tensor.ne.contains(&0),
                "{} lies outside its buffer",
                tensor.name()
            );
            Ok(position)
        };
        let nodes = graph.computed().map(|(_, node)| node).take_while(|_| !all.is_empty());
        for node in nodes.filter(|node| !gpu.compute.views.contains(&node.op)) {
            let list = sources(node).nth(1).filter(|list| {
                node.op == gpu.compute.set_rows
                    && node.ne[2..] == [1; 2]
                    && spans::is_list_of_rows(gpu, list)
            });
            let mut operands = Vec::from_iter(sources(node));
            match list.zip(home(node)?) {
                Some((list, position)) => {
                    operands.truncate(2);
                    spans[position].get_or_insert_default();
                    RowWrites::add(&mut row_writes, gpu, (node, list), &all[position].1);
                }
                None => operands.push(node),
            }
            for tensor in operands {
                if let Some(position) = home(tensor)? {
                    spans[position].get_or_insert_default().extend(spans::of_operand(gpu, tensor));
                }
            }
        }
        let named = all.into_iter().zip(spans);
        let buffers =
            named.filter_map(|((_, buffer), spans)| Some((buffer, merged(spans?)))).collect();
        let sets_rows = graph.computed().any(|(_, node)| node.op == gpu.compute.set_rows);
        Ok(Self { buffers, row_writes, sets_rows })
    }

    fn commit(&self, gpu: &Gpu, graph: Graph) -> Result<()> {
        for (buffer, spans) in &self.buffers {
            buffer.touch(spans, Some(graph.backend))?;
        }
        for writes in &self.row_writes {
            writes.buffer.touch(&writes.spans(gpu, graph), Some(graph.backend))?;
        }
        Ok(())
    }
}

impl RowWrites {
    fn add(
        all: &mut Vec<Self>,
        gpu: &Gpu,
        (node, list): (&ggml_tensor, &ggml_tensor),
        buffer: &Arc<Buffer>,
    ) {
        let (list, row_bytes) = (Ptr(ptr::from_ref(list).cast_mut()), node.nb[1] as u64);
        let is_alike = |it: &&mut Self| {
            (&it.list, it.row_bytes) == (&list, row_bytes) && Arc::ptr_eq(&it.buffer, buffer)
        };
        let target = spans::whole(gpu, node);
        match all.iter_mut().find(is_alike) {
            Some(alike) => alike.targets.push(target),
            None => {
                all.push(Self { list, buffer: buffer.clone(), row_bytes, targets: vec![target] })
            }
        }
    }

    /// Reads the list, unless it makes no difference.
    fn spans(&self, gpu: &Gpu, graph: Graph) -> Vec<Span> {
        // SAFETY: the list is a tensor of the graph.
        let list = unsafe { &*self.list.0 };
        let is_long = list.ne[0] > i64::from(u16::MAX);
        let has_all = |pages: &mut Pages| self.targets.iter().all(|it| pages.has_all_of(it));
        if is_long && self.buffer.with_pages(has_all) != Some(false) {
            return self.targets.clone();
        }
        let (api, mut bytes) = (&gpu.compute.api, vec![0; list.dim(0) * list.nb[0]]);
        // SAFETY: the list has so many bytes, and the copy is over before they are read.
        unsafe {
            (api.ggml_backend_tensor_get_async)(
                graph.backend,
                list,
                bytes.as_mut_ptr().cast(),
                0,
                bytes.len(),
            );
            (api.ggml_backend_synchronize)(graph.backend);
        }
        let runs = spans::runs_of_rows(&spans::row_numbers(list, &bytes), self.row_bytes);
        let mut spans = Vec::with_capacity(runs.len() * self.targets.len());
        for target in &self.targets {
            let address = |row: u64| {
                target.start.saturating_add(row.saturating_mul(self.row_bytes)).min(target.end)
            };
            spans.extend(runs.iter().map(|rows| address(rows.start)..address(rows.end)));
        }
        spans
    }
}

/// The same addresses in as few spans as can be.
fn merged(mut spans: Vec<Span>) -> Vec<Span> {
    spans.sort_unstable_by_key(|span| span.start);
    spans.dedup_by(|next, last| {
        let touches = next.start <= last.end;
        if touches {
            last.end = last.end.max(next.end);
        }
        touches
    });
    spans
}
