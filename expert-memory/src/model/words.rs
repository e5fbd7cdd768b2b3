//! The words of tensors' names. Steps are divided by dots, and a step's words by underscores.

/// What a quantiser or a framework adds to the name of a matrix.
const SUFFIXES: [&str; 6] = ["weight", "bias", "scale", "blocks", "qweight", "qzeros"];

pub(super) fn words(name: &str) -> impl DoubleEndedIterator<Item = &str> {
    name.split(['.', '_'])
}

pub(super) fn has_word(name: &str, any_of: &[&str]) -> bool {
    words(name).any(|word| any_of.contains(&word))
}

pub(super) fn is_suffix(word: &str) -> bool {
    SUFFIXES.iter().any(|suffix| word.starts_with(suffix))
}

/// The name of the matrix that a tensor holds, or holds the scales or the bias of: `w1` for
/// `w1.qweight` and `w1_bias`.
pub(super) fn stem(name: &str) -> &str {
    let kept: usize = words(name).take_while(|it| !is_suffix(it)).map(|it| it.len() + 1).sum();
    match name.get(..kept) {
        Some(stem) => stem.trim_end_matches(['.', '_']),
        None => name,
    }
}

/// Whether a tensor goes with a matrix, as its bias, scales or zero points do, and is not the matrix.
pub(super) fn is_auxiliary(name: &str) -> bool {
    let starts = ["bias", "scale", "zero", "qzero", "idx", "absmax", "quant", "mask"];
    words(name).any(|word| starts.iter().any(|start| word.starts_with(start)))
}

pub(super) fn without_digits(name: &str) -> String {
    name.replace(|c: char| c.is_ascii_digit(), "")
}

pub(super) fn is_shared(name: &str) -> bool {
    has_word(name, &["shared", "share", "shexp"]) && is_feed_forward(name)
}

pub(super) fn is_feed_forward(name: &str) -> bool {
    has_word(name, &["mlp", "moe", "ffn", "ff", "feed", "feedforward", "expert", "experts"])
}

pub(super) fn is_attention(name: &str) -> bool {
    has_word(name, &["attn", "attention"])
}

/// Convolutions have three dimensions too.
pub(super) fn is_convolution(name: &str) -> bool {
    name.contains("conv")
}

pub(super) fn is_draft(name: &str) -> bool {
    has_word(name, &["mtp", "nextn", "draft", "eagle"])
}
