//! Finds the sets of experts in one layer, by structure.
//!
//! Experts are either the same tensors repeated under a running number, or stacks of matrices that
//! have the same outermost length. In a module called "experts" that is enough. Elsewhere their
//! number must be the router's or the configuration's, or the module plainly a feed-forward block.

use std::collections::{BTreeMap, BTreeSet};

use super::name::{Name, Number};
use crate::model::{
    checkpoint::Reason,
    words::{self, has_word, stem},
};

/// A tensor of the layer.
#[derive(Clone, Copy)]
pub(super) struct Entry<'a> {
    /// Its place among the model's tensors.
    pub index: usize,
    pub name: Name<'a>,
    pub shape: &'a [u64],
    pub dtype: &'a str,
    pub bytes: usize,
}

impl Entry<'_> {
    /// The number of matrices, if this is a stack of them.
    pub fn stacked(&self) -> Option<u64> {
        let is_stack = self.shape.len() > 2 && !words::is_convolution(self.name.path);
        is_stack.then(|| self.shape[0]).filter(|&count| count > 1)
    }
}

/// A tensor that is routed.
pub(super) struct Member<'a> {
    pub entry: Entry<'a>,
    /// None if it holds all experts.
    pub expert: Option<u32>,
    /// Its name inside the module, with `E` for the expert's number.
    pub part: String,
}

/// Experts that are chosen together.
pub(super) struct Set<'a> {
    /// At least one.
    pub members: Vec<Member<'a>>,
    /// The number of experts whose rows lie end to end in each matrix, as DBRX keeps them.
    pub flattened: Option<u64>,
}

impl<'a> Set<'a> {
    pub fn name(&self) -> Name<'a> {
        self.members[0].entry.name
    }

    /// Whether its name, and not only its shapes, says that these are experts.
    pub fn is_named(&self) -> bool {
        self.name().is_marked || has_word(self.name().path, &["moe"])
    }

    pub fn bytes(&self) -> u128 {
        self.members.iter().map(|it| it.entry.bytes as u128).sum()
    }

    pub fn experts(&self) -> u64 {
        let numbers: BTreeSet<_> = self.members.iter().filter_map(|it| it.expert).collect();
        let stacked = self.members.iter().find_map(|it| it.entry.stacked());
        match numbers.len() {
            0 => self.flattened.or(stacked).unwrap_or(0),
            count => count as u64,
        }
    }

    /// The number of differently named matrices in an expert.
    pub fn matrices(&self) -> usize {
        let matrices = self.members.iter().filter(|it| it.entry.shape.len() > 1);
        matrices.map(|it| stem(&it.part)).collect::<BTreeSet<_>>().len()
    }
}

/// The names that are the same up to a number.
#[derive(Default)]
struct Run {
    values: BTreeSet<u32>,
    has_third_dimension: bool,
    /// Of the stacks that could hold all experts.
    longest_stack: Option<u64>,
}

pub(super) struct Layer<'a> {
    pub sets: Vec<Set<'a>>,
    /// Tensors that are not routed, and why. A gate that is also in a set is an expert's.
    pub left: Vec<(Entry<'a>, Reason)>,
    /// How many experts the configuration says that there are, and how many its routers do.
    declared: &'a BTreeSet<u64>,
    router_rows: BTreeSet<u64>,
}

impl<'a> Layer<'a> {
    pub fn new(entries: &[Entry<'a>], declared: &'a BTreeSet<u64>) -> Self {
        let mut layer = Self { sets: vec![], left: vec![], declared, router_rows: BTreeSet::new() };
        let mut modules = BTreeMap::<_, Vec<_>>::new();
        for &entry in entries {
            let name = entry.name;
            if name.is_shared() {
                layer.left.push((entry, Reason::SharedExpert));
                continue;
            }
            if name.is_router(entry.shape) {
                layer.left.push((entry, Reason::Router));
                if let [rows, _] = *entry.shape
                    && rows > 1
                    && !name.path.ends_with("bias")
                {
                    layer.router_rows.insert(rows);
                }
            }
            if !name.says_router() {
                modules.entry(name.module).or_default().push(entry);
            }
        }
        // `gate_experts` and `down_experts` are the matrices of one set, as are `up.experts` and
        // `down.experts`.
        let mut matrices = BTreeMap::<_, Vec<_>>::new();
        for entries in modules.into_values() {
            let name = entries[0].name;
            let members =
                if name.is_marked { layer.marked(&entries) } else { layer.plain(&entries) };
            let is_nameless =
                |it: &Member| it.entry.shape.len() > 1 && matches!(stem(&it.part), "" | "E");
            if name.is_marked && members.iter().any(is_nameless) {
                matrices.entry(name.block().split('.').next()).or_default().extend(members);
            } else {
                layer.add(members);
            }
        }
        matrices.into_values().for_each(|members| layer.add(members));
        layer
    }

    /// Whether it has a router that is known by its name, and not only guessed from a shape.
    pub fn has_named_router(&self) -> bool {
        !self.router_rows.is_empty()
    }

    fn counts(&self) -> impl Iterator<Item = u64> {
        self.declared.union(&self.router_rows).copied()
    }

    fn is_count(&self, count: u64) -> bool {
        self.declared.contains(&count) || self.router_rows.contains(&count)
    }

    fn add(&mut self, members: Vec<Member<'a>>) {
        if !members.is_empty() {
            self.sets.push(Set { flattened: self.flattened(&members), members });
        }
    }

    /// Everything in a module called "experts" is routed, but for a common norm.
    fn marked(&mut self, entries: &[Entry<'a>]) -> Vec<Member<'a>> {
        let mut members = self.number(entries);
        let is_norm = |it: &mut Member| {
            it.expert.is_none() && it.part.split('.').any(|step| step.ends_with("norm"))
        };
        self.left.extend(members.extract_if(.., is_norm).map(|it| (it.entry, Reason::Common)));
        members
    }

    fn plain(&mut self, entries: &[Entry<'a>]) -> Vec<Member<'a>> {
        let (numbered, rest): (Vec<_>, Vec<_>) =
            self.number(entries).into_iter().partition(|it| it.expert.is_some());
        let experts: BTreeSet<_> = numbered.iter().map(|it| it.expert).collect();
        if let Some(matrix) = numbered.iter().find(|it| it.entry.shape.len() > 1) {
            // The numbers could also be those of a sequence of steps, so two prove nothing.
            let (path, count) = (matrix.entry.name.path, experts.len() as u64);
            let is_counted = self.is_count(count) && !words::is_attention(path);
            if has_word(path, &["moe"]) || (is_counted && count > 2) {
                return numbered;
            }
        }
        self.stacks(rest)
    }

    /// The stacks of matrices among `others`, if they are experts, with their scales and biases.
    fn stacks(&mut self, others: Vec<Member<'a>>) -> Vec<Member<'a>> {
        let stacks: Vec<_> = others.iter().filter(|it| it.entry.stacked().is_some()).collect();
        let Some(first) = stacks.first().map(|it| it.entry) else { return Vec::new() };
        let (path, count) = (first.name.path, first.shape[0]);
        let stems: BTreeSet<_> = stacks.iter().map(|it| matrix(it.entry.name.inside)).collect();
        let belongs = |it: &Member| {
            let inside = it.entry.name.inside;
            let ends = inside.match_indices(['.', '_']).map(|(end, _)| end).take(16);
            ends.chain([inside.len()]).any(|end| stems.contains(&inside[..end]))
        };
        // Quantisers give dense matrices a third dimension too, but then the outermost lengths of
        // a block's tensors differ.
        let is_even = |it: &Member| it.entry.shape.first().is_none_or(|&it| it == count || it == 1);
        let are_even = others.iter().filter(|it| belongs(it)).all(is_even);
        let is_counted = self.is_count(count);
        let is_feed_forward = words::is_feed_forward(path);
        let signs = [is_counted, is_feed_forward, stems.len() > 1].map(usize::from);
        let is_likely = are_even && signs.iter().sum::<usize>() > 1;
        if words::is_attention(path) || !(is_likely || has_word(path, &["moe"])) {
            return Vec::new();
        }
        let (members, strays): (Vec<_>, Vec<_>) = others.into_iter().partition(belongs);
        let is_stray = |it: &Entry| it.shape.len() > 1 && !it.name.is_router(it.shape);
        let strays: Vec<_> = strays.iter().map(|it| it.entry).filter(is_stray).collect();
        // A router under a name of its own has a row for each expert.
        let rows = strays.iter().filter(|it| it.shape[0] == count).count();
        for stray in strays {
            if stray.shape[0] == count && rows == 1 && self.router_rows.is_empty() {
                self.left.push((stray, Reason::Router));
            } else if stray.shape[0] == count || has_word(stray.name.path, &["moe"]) {
                self.left.push((stray, Reason::LooksRouted));
            }
        }
        members
    }

    /// Finds the expert's number in each name that has one, wherever it stands.
    fn number(&self, entries: &[Entry<'a>]) -> Vec<Member<'a>> {
        let mut runs = BTreeMap::<&str, Run>::new();
        let is_uncounted = self.counts().next().is_none();
        for entry in entries {
            let stacked = entry.stacked().filter(|&it| is_uncounted || self.is_count(it));
            for number in entry.name.numbers() {
                let run = runs.entry(number.before).or_default();
                run.values.insert(number.value);
                run.has_third_dimension |= entry.shape.len() > 2;
                run.longest_stack = stacked.max(run.longest_stack);
            }
        }
        let counts_experts = |number: &Number| {
            let run = &runs[number.before];
            let count = run.values.len() as u64;
            let is_counted = self.is_count(count);
            if number.is_step {
                // Stacks may be numbered too, as the steps of one block.
                run.longest_stack.is_none_or(|length| length < count) || (is_counted && count > 3)
            } else {
                // `w1`, `w2` and `w3` do not start at zero, and `wi_0` and `wi_1` are only two.
                !run.has_third_dimension && run.values.contains(&0) && (count > 2 || is_counted)
            }
        };
        let member = |&entry: &Entry<'a>| {
            let is_plain = |it: &Number| entry.name.is_marked && it.before.is_empty();
            let mut numbers = entry.name.numbers().filter(|it| is_plain(it) || counts_experts(it));
            let number = numbers.clone().find(|it| it.is_step).or_else(|| numbers.next());
            let part = match &number {
                Some(Number { before, after, .. }) => format!("{before}E{after}"),
                None => entry.name.inside.into(),
            };
            Member { entry, expert: number.map(|it| it.value), part }
        };
        entries.iter().map(member).collect()
    }

    /// Matrices of one shape, in a type that is not packed, can be divided by rows.
    fn flattened(&self, members: &[Member]) -> Option<u64> {
        let matrices: Vec<_> = members.iter().filter(|it| it.entry.shape.len() > 1).collect();
        let shape @ &[rows, columns] = matrices.first()?.entry.shape else { return None };
        let is_plain = |it: &&Member| {
            let is_float = matches!(it.entry.dtype, "F16" | "BF16" | "F32" | "F64");
            it.expert.is_none() && it.entry.shape == shape && is_float
        };
        let count = self.counts().next().filter(|_| self.counts().nth(1).is_none())?;
        // With a row for each of the router's inputs, the experts lie side by side instead.
        let is_transposed =
            rows != columns && self.left.iter().any(|(it, _)| it.shape == [count, rows]);
        let divides = matrices.len() > 1 && rows.is_multiple_of(count) && !is_transposed;
        (divides && matrices.iter().all(is_plain)).then_some(count)
    }
}

/// The name of the matrix of a stack, whatever a quantiser calls the stack itself.
fn matrix(inside: &str) -> &str {
    match stem(inside) {
        whole if whole == inside => inside.rsplit_once('.').map_or(inside, |(matrix, _)| matrix),
        stem => stem,
    }
}
