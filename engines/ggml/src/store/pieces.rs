//! Where a graph is cut: before each layer's first product with experts of the store.

use std::{ops::Range, slice};

use anyhow::{Result, ensure};

use super::{Gpu, weights::Weights};
use crate::ggml::sys::*;

/// A graph that ggml has given to a backend.
#[derive(Clone, Copy)]
pub struct Graph<'a> {
    pub raw: &'a ggml_cgraph,
    pub backend: ggml_backend_t,
}

/// Nodes that run with one layer's experts on the device.
pub struct Piece {
    pub nodes: Range<usize>,
    /// Missing in the graph's first piece.
    pub experts: Option<Products>,
}

/// The products of a piece with one layer's experts.
pub struct Products {
    pub layer: u32,
    /// `[routed, tokens]`, whose rows may lie apart.
    pub ids: *mut ggml_tensor,
    pub routed: usize,
    pub tokens: usize,
    /// The experts in the layer.
    pub experts: usize,
    pub nodes: Vec<Product>,
}

#[derive(Clone, Copy)]
pub struct Product {
    /// Among the graph's nodes.
    pub position: usize,
    /// The part by which it multiplies.
    pub part: usize,
}

impl<'a> Graph<'a> {
    /// # Safety
    ///
    /// `raw` is a graph for `backend`, all of whose tensors are allocated. Nothing else uses either
    /// while the result lives.
    pub unsafe fn new(raw: &'a ggml_cgraph, backend: ggml_backend_t) -> Self {
        Self { raw, backend }
    }

    pub fn node_pointers(&self) -> &'a [*mut ggml_tensor] {
        // SAFETY: a graph has so many nodes.
        unsafe { slice::from_raw_parts(self.raw.nodes, self.raw.n_nodes as usize) }
    }

    /// The nodes that the backend would not skip, with their positions.
    pub fn computed(&self) -> impl Iterator<Item = (usize, &'a ggml_tensor)> + use<'a> {
        // SAFETY: the nodes are live, and are changed only while a piece is enqueued.
        let nodes = self.node_pointers().iter().map(|&node| unsafe { &*node });
        nodes.enumerate().filter(|(_, node)| node.is_computed())
    }

    pub fn cut(&self, gpu: &Gpu, weights: &Weights) -> Result<Vec<Piece>> {
        let mut pieces = vec![Piece { nodes: 0..0, experts: None }];
        for (position, node) in self.computed() {
            let place = weights.place_of(node.src[0]).filter(|_| node.op == gpu.compute.mul_mat_id);
            let mut others = sources(node).skip(usize::from(place.is_some()));
            let is_stored = |it: &ggml_tensor| buffer_type(gpu, it) == Some(gpu.stored_type);
            ensure!(!others.any(is_stored), "{} uses experts in an unknown way", node.name());
            let Some((layer, part)) = place else { continue };

            let (ids, product) = (node.src[2], Product { position, part });
            let last = pieces.last_mut().expect("there is a first piece");
            if let Some(products) = &mut last.experts
                && (products.layer, products.ids) == (layer, ids)
            {
                products.nodes.push(product);
                continue;
            }
            last.nodes.end = position;
            // SAFETY: a product has its sources.
            let ([routed, tokens], experts) =
                unsafe { ([0, 1].map(|axis| (*ids).dim(axis)), (*node.src[0]).dim(2)) };
            let products = Products { layer, ids, routed, tokens, experts, nodes: vec![product] };
            pieces.push(Piece { nodes: position..position, experts: Some(products) });
        }
        pieces.last_mut().expect("there is a first piece").nodes.end = self.node_pointers().len();
        Ok(pieces)
    }
}

impl Piece {
    /// The same nodes, with each product at the start of a piece of its own.
    pub fn by_part(&self, products: &Products) -> Vec<Self> {
        let ends = products.nodes.iter().skip(1).map(|next| next.position).chain([self.nodes.end]);
        let piece = |(&product, end): (&Product, usize)| Self {
            nodes: product.position..end,
            experts: Some(Products { nodes: vec![product], ..*products }),
        };
        products.nodes.iter().zip(ends).map(piece).collect()
    }
}

impl Products {
    /// How many ids there are.
    pub fn count(&self) -> usize {
        self.routed * self.tokens
    }
}

pub fn sources(node: &ggml_tensor) -> impl Iterator<Item = &ggml_tensor> {
    // SAFETY: a node's sources are null, or live for as long as it is.
    node.src.iter().filter_map(|&source| unsafe { source.as_ref() })
}

pub fn buffer_type(gpu: &Gpu, tensor: &ggml_tensor) -> Option<ggml_backend_buffer_type_t> {
    let buffer = Some(tensor.buffer).filter(|buffer| !buffer.is_null());
    // SAFETY: a tensor's buffer outlives it.
    buffer.map(|buffer| unsafe { (gpu.ggml.api.ggml_backend_buffer_get_type)(buffer) })
}
