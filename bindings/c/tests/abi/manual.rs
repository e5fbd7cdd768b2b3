//! The manual's C++ is quoted from examples that are built and run. Its Rust blocks are doctests.

const MANUAL: &str = include_str!("../../../../docs/embedding.md");
const EXAMPLES: [&str; 7] = [
    include_str!("../../examples/complement.cpp"),
    include_str!("../../examples/devices.cpp"),
    include_str!("../../examples/engine.hpp"),
    include_str!("../../examples/graph.cu"),
    include_str!("../../examples/layers.cpp"),
    include_str!("../../examples/pins.cpp"),
    include_str!("../../examples/store.cpp"),
];

fn lines(text: &str) -> Vec<&str> {
    text.trim().lines().map(str::trim).collect()
}

#[test]
fn every_cpp_block_is_a_passage_of_an_example() {
    let blocks = MANUAL.split("```").filter_map(|block| block.strip_prefix("cpp"));
    let blocks: Vec<_> = blocks.map(lines).collect();
    assert!(!blocks.is_empty());
    for block in blocks {
        let has_it = |example| lines(example).windows(block.len()).any(|passage| passage == block);
        assert!(EXAMPLES.into_iter().any(has_it), "no example has {block:#?}");
    }
}

#[test]
fn every_name_of_the_interface_is_in_the_header() {
    let words = |text: &'static str| text.split(|c: char| !c.is_alphanumeric() && c != '_');
    let header: Vec<_> = words(include_str!("../../include/hostpin.h")).collect();
    let names = words(MANUAL).filter(|word| {
        let is_crate = ["hostpin_backends", "hostpin_c"].contains(word);
        let is_option = word.starts_with("HOSTPIN_CARGO") || *word == "HOSTPIN_FEATURES";
        ["hostpin_", "Hostpin", "HOSTPIN_"].iter().any(|it| word.starts_with(it))
            && !is_crate
            && !is_option
    });
    assert_eq!(names.filter(|name| !header.contains(name)).collect::<Vec<_>>(), [""; 0]);
}

/// No call can tell a wrong queue by its handle, so these words are all that protects an engine.
#[test]
fn the_header_and_the_manual_show_how_to_choose_and_check_a_sycl_queue() {
    let pages =
        [include_str!("../../include/hostpin.h"), include_str!("../../../../docs/backends.md")];
    for needed in
        ["in_order{}", "immediate_command_list{}", "std::get_if<ze_command_list_handle_t>"]
    {
        assert!(pages.iter().all(|page| page.contains(needed)), "{needed}");
    }
}
