//! What the store needs of ggml beyond what pins do: its graphs, and running them.

use std::{
    ffi::{CStr, c_int, c_uint},
    mem::offset_of,
    ptr,
};

use super::{Ggml, MAX_WORDS, WORD, symbols, sys::*};

pub type GraphCompute = unsafe extern "C" fn(ggml_backend_t, *mut ggml_cgraph) -> c_int;

/// The bytes in front of each object in a ggml context.
const OBJECT_HEADER: usize = 32;
/// The operations that we look for are among so many first ones.
const EARLY_OPERATIONS: c_uint = 64;
/// Between a backend's copies and its `graph_compute` are `synchronize` and four functions for plans.
const CALLS_BEFORE_COMPUTE: usize = 5;

pub struct Compute {
    pub api: ComputeApi,
    /// The word of a `ggml_backend` that names its `graph_compute`.
    pub graph_compute_word: usize,
    /// The word of a `ggml_backend_buffer` that names its `reset`.
    buffer_reset_word: Option<usize>,
    /// The numbers of operations, which have changed within an API version.
    pub mul_mat: c_uint,
    pub mul_mat_id: c_uint,
    pub cont: c_uint,
    pub set_rows: c_uint,
    pub none: c_uint,
    /// Those that touch no memory.
    pub views: [c_uint; 5],
}

/// A ggml context for a few tensors without memory, and a small graph.
pub struct Context<'a> {
    api: &'a ComputeApi,
    raw: *mut ggml_context,
}

impl Compute {
    /// Finds the functions and checks the structs, or says what is wrong.
    pub fn find() -> Result<Self, String> {
        let api = ComputeApi::resolve(symbols::finder())
            .map_err(|missing| format!("this ggml does not export {missing}"))?;
        let context = Context::new(&api);
        let (graph, [.., product]) = context.product(GGML_TYPE_F32, [1, 1, 1], [1, 1]);
        // SAFETY: the context has these objects. `nodes` is at the same place in every version, and
        // a graph's nodes directly follow it, which gives its size.
        let is_known = unsafe {
            (api.ggml_tensor_overhead)() == OBJECT_HEADER + size_of::<ggml_tensor>()
                && (*graph).nodes.addr() == graph.addr() + size_of::<ggml_cgraph>()
                && (*product).is_computed()
        };
        drop(context);
        let unknown = "this ggml's graphs are of another form than the plug-in knows";
        let graph_compute_word = graph_compute_word(&api).filter(|_| is_known).ok_or(unknown)?;
        // SAFETY: every version has more operations than that, and their names are C strings.
        let names =
            (0..EARLY_OPERATIONS).map(|it| unsafe { CStr::from_ptr((api.ggml_op_name)(it)) });
        let number = |name: &CStr| {
            names.clone().position(|it| it == name).map(|it| it as c_uint).ok_or(unknown)
        };
        let none = number(c"NONE")?;
        Ok(Self {
            graph_compute_word,
            buffer_reset_word: buffer_reset_word(&api),
            mul_mat: number(c"MUL_MAT")?,
            mul_mat_id: number(c"MUL_MAT_ID")?,
            cont: number(c"CONT")?,
            set_rows: number(c"SET_ROWS")?,
            none,
            views: [
                none,
                number(c"VIEW")?,
                number(c"RESHAPE")?,
                number(c"PERMUTE")?,
                number(c"TRANSPOSE")?,
            ],
            api,
        })
    }

    /// Whether the tables of buffers and backends have just the ways to touch memory that we declare.
    pub fn knows_every_access(&self, ggml: &Ggml) -> bool {
        let buffer_table = match ggml.version {
            2 => size_of::<ggml_backend_buffer_i_head>(),
            _ => size_of::<ggml_backend_buffer_i_v3>(),
        };
        ggml.buffer_type_word * WORD == buffer_table
            && self.buffer_reset_word == Some(offset_of!(ggml_backend_buffer_i_head, reset) / WORD)
            && self.graph_compute_word
                == size_of::<ggml_backend_head>() / WORD + CALLS_BEFORE_COMPUTE
    }
}

impl<'a> Context<'a> {
    pub fn new(api: &'a ComputeApi) -> Self {
        let params =
            ggml_init_params { mem_size: 1 << 16, mem_buffer: ptr::null_mut(), no_alloc: true };
        // SAFETY: ggml allocates the context's memory itself.
        Self { api, raw: unsafe { (api.ggml_init)(params) } }
    }

    /// The graph of one `MUL_MAT_ID`, with its weights, its input, its ids and its result.
    pub fn product(
        &self,
        kind: c_uint,
        [columns, rows, experts]: [i64; 3],
        [routed, tokens]: [i64; 2],
    ) -> (*mut ggml_cgraph, [*mut ggml_tensor; 4]) {
        let Self { api, raw } = *self;
        // SAFETY: the context has room for these, and their shapes fit together.
        unsafe {
            let weights = (api.ggml_new_tensor_3d)(raw, kind, columns, rows, experts);
            let input = (api.ggml_new_tensor_3d)(raw, GGML_TYPE_F32, columns, 1, tokens);
            let ids = (api.ggml_new_tensor_3d)(raw, GGML_TYPE_I32, routed, tokens, 1);
            let product = (api.ggml_mul_mat_id)(raw, weights, input, ids);
            let graph = (api.ggml_new_graph_custom)(raw, 8, false);
            (api.ggml_build_forward_expand)(graph, product);
            (graph, [weights, input, ids, product])
        }
    }
}

impl Drop for Context<'_> {
    fn drop(&mut self) {
        // SAFETY: the context is ours.
        unsafe { (self.api.ggml_free)(self.raw) }
    }
}

/// Finds the word by passing backends in which just one word is a function that answers 1.
fn graph_compute_word(api: &ComputeApi) -> Option<usize> {
    extern "C" fn answer<const N: c_int>(_: ggml_backend_t, _: *mut ggml_cgraph) -> c_int {
        N
    }
    (0..MAX_WORDS).find(|&word| {
        let mut backend: [GraphCompute; MAX_WORDS] = [answer::<0>; MAX_WORDS];
        backend[word] = answer::<1>;
        let graph = &mut ggml_cgraph::default();
        // SAFETY: in these versions the function only calls one of those words.
        unsafe { (api.ggml_backend_graph_compute_async)(backend.as_mut_ptr().cast(), graph) == 1 }
    })
}

/// Finds the word by passing buffers in which just one word is a function, which marks the last word.
fn buffer_reset_word(api: &ComputeApi) -> Option<usize> {
    type Words = [Option<unsafe extern "C" fn(ggml_backend_buffer_t)>; MAX_WORDS];
    unsafe extern "C" fn mark(buffer: ggml_backend_buffer_t) {
        // SAFETY: this is the array below.
        unsafe { (*buffer.cast::<Words>())[MAX_WORDS - 1] = Some(mark) };
    }
    (0..MAX_WORDS - 1).find(|&word| {
        let mut buffer: Words = [None; MAX_WORDS];
        buffer[word] = Some(mark);
        // SAFETY: in these versions the function only calls one of those words, unless that is null.
        unsafe { (api.ggml_backend_buffer_reset)(buffer.as_mut_ptr().cast()) };
        buffer[MAX_WORDS - 1].is_some()
    })
}
