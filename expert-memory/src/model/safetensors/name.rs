//! Takes a tensor's name apart.
//!
//! In `model.layers.3.mlp.experts.7.w1.weight` the *stack* is `model.layers`, the *layer* 3, the
//! *module* `mlp.experts`, and `7.w1.weight` is *inside* the module.

use crate::model::words::{self, has_word, is_suffix, words};

/// The words to which a number may be joined, as in `expert_7` and `layer3`.
const NUMBERED: [&str; 6] = ["expert", "experts", "layer", "layers", "block", "blocks"];
/// No more of a name's numbers are considered.
const MAX_NUMBERS: usize = 8;

/// The name with its numbers as steps of their own, and the layer's before the expert's.
pub(super) fn canonical(name: &str) -> String {
    let mut steps: Vec<&str> = Vec::new();
    for step in name.split(['.', '/']) {
        let head = step.trim_end_matches(|c: char| c.is_ascii_digit());
        let word = head.trim_end_matches(['_', '-']);
        if head != step && words(word).next_back().is_some_and(|it| NUMBERED.contains(&it)) {
            steps.extend([word, &step[head.len()..]]);
        } else {
            steps.push(step);
        }
    }
    if let Some(first) = steps.iter().position(|step| number(step).is_some())
        && first > 0
        && is_marker(steps[first - 1], true)
        && let [_, _, word, layer, ..] = &steps[first - 1..]
        && NUMBERED.contains(word)
        && number(layer).is_some()
    {
        steps[first - 1..first + 3].rotate_left(2);
    }
    steps.join(".")
}

fn number(step: &str) -> Option<u32> {
    step.parse().ok()
}

/// Whether a step says that what follows is experts. `switch_mlp` is MLX's word for them.
fn is_marker(step: &str, is_before_number: bool) -> bool {
    match words(step).next_back() {
        Some("experts" | "exps") => true,
        Some("expert") => is_before_number,
        _ => step.starts_with("switch_"),
    }
}

/// Whether any step of a canonical name says "experts".
pub(super) fn has_marker(name: &str) -> bool {
    marker(&steps(name)).is_some()
}

/// Each step, after the offset at which it begins.
fn steps(name: &str) -> Vec<(usize, &str)> {
    let mut next = 0;
    let placed = name.split('.').map(|step| {
        next += step.len() + 1;
        (next - step.len() - 1, step)
    });
    placed.collect()
}

fn marker(steps: &[(usize, &str)]) -> Option<usize> {
    let is_number = |index: usize| steps.get(index).is_some_and(|it| number(it.1).is_some());
    (0..steps.len()).find(|&index| is_marker(steps[index].1, is_number(index + 1)))
}

#[derive(Clone, Copy)]
pub(super) struct Name<'a> {
    pub stack: &'a str,
    pub layer: u32,
    /// All that follows the layer.
    pub path: &'a str,
    pub module: &'a str,
    pub inside: &'a str,
    /// Whether the module is called "experts". If not, only shapes and numbers can tell.
    pub is_marked: bool,
}

/// A run of digits inside a module.
#[derive(Clone)]
pub(super) struct Number<'a> {
    pub before: &'a str,
    pub value: u32,
    pub after: &'a str,
    /// Whether it is a whole step, unlike the 1 of `w1`.
    pub is_step: bool,
}

impl<'a> Name<'a> {
    /// Takes a canonical name apart, if it is in a layer.
    pub fn parse(name: &'a str) -> Option<Self> {
        let all = steps(name);
        let mut numbers = (1..all.len() - 1).filter(|&index| number(all[index].1).is_some());
        let first = numbers.clone().next()?;
        let limit = marker(&all[first..]).map_or(all.len(), |marker| first + marker);
        let index = numbers.find(|&it| it < limit && all[it - 1].1 == "layers").unwrap_or(first);
        let (stack, layer) = (&name[..all[index].0 - 1], number(all[index].1)?);
        let path = &name[all[index + 1].0..];

        let steps = steps(path);
        let marker = marker(&steps);
        // Otherwise it is the feed-forward block, or any step that is not itself a matrix.
        let holds_matrices = |index: &usize| {
            steps.get(index + 1).is_some_and(|next| !words(next.1).next().is_some_and(is_suffix))
        };
        let feed_forward = steps.iter().position(|it| words::is_feed_forward(it.1));
        let last =
            marker.or(feed_forward.filter(holds_matrices)).or(Some(0).filter(holds_matrices));
        let end = last.map_or(0, |last| steps[last].0 + steps[last].1.len());
        let (module, inside) = path.split_at(end);
        let inside = inside.strip_prefix('.').unwrap_or(inside);
        Some(Self { stack, layer, path, module, inside, is_marked: marker.is_some() })
    }

    /// The block that holds these experts and their router.
    pub fn block(&self) -> &'a str {
        match self.is_marked {
            true => self.module.rsplit_once('.').map_or("", |(block, _)| block),
            false => self.module,
        }
    }

    /// The path without its last step.
    pub fn parent(&self) -> Option<&'a str> {
        self.path.rsplit_once('.').map(|(parent, _)| parent)
    }

    pub fn numbers(&self) -> impl Iterator<Item = Number<'a>> + Clone + use<'a> {
        let (inside, mut next) = (self.inside, 0);
        let runs = inside.split(|c: char| !c.is_ascii_digit() && c.is_ascii()).map(move |run| {
            let start = next;
            next += run.len() + 1;
            let (before, after) = (&inside[..start], &inside[start + run.len()..]);
            let is_step = matches!(before.bytes().next_back(), None | Some(b'.'))
                && matches!(after.bytes().next(), None | Some(b'.'));
            Some(Number { before, value: number(run)?, after, is_step })
        });
        runs.flatten().take(MAX_NUMBERS)
    }

    /// Whatever an expert's own tensors are called, they are its own.
    fn is_in_expert(&self) -> bool {
        self.is_marked && self.inside.split('.').any(|step| number(step).is_some())
    }

    pub fn is_shared(&self) -> bool {
        words::is_shared(if self.is_in_expert() { self.module } else { self.path })
    }

    pub fn is_adapter(&self) -> bool {
        self.path.contains("lora_A") || self.path.contains("lora_B")
    }

    /// Whether the name leaves no doubt that this is part of a router.
    pub fn says_router(&self) -> bool {
        !self.is_in_expert()
            && (has_word(self.path, &["router", "routing"])
                || self.path.contains("e_score_correction")
                || self.path.ends_with("expert_bias"))
    }

    /// A router is often called a gate, and so is one of an expert's matrices.
    pub fn is_router(&self, shape: &[u64]) -> bool {
        let may_be_gate = !self.is_marked
            && shape.len() <= 2
            && !words::is_attention(self.path)
            && !self.numbers().any(|it| it.is_step);
        let is_gate = |step| matches!(step, "gate" | "gating" | "wg");
        self.says_router() || (may_be_gate && self.path.split('.').any(is_gate))
    }

    /// A first guess from this tensor alone.
    pub fn may_be_routed(&self, shape: &[u64]) -> bool {
        let is_stack = shape.len() > 2 && !words::is_convolution(self.path);
        let is_numbered = self.numbers().any(|it| it.is_step) && has_word(self.module, &["moe"]);
        let is_likely = words::is_feed_forward(self.path) && (is_stack || is_numbered);
        (self.is_marked || is_likely)
            && !(self.is_shared() || self.says_router() || words::is_attention(self.path))
    }
}
