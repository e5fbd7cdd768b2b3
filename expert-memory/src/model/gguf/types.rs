//! The tensor types of llama.cpp and ik_llama.cpp.

use std::ops::Range;

/// Id, name, elements in a block, bytes in a block, and bytes that each row adds. Sorted by id.
#[rustfmt::skip]
const TYPES: &[(u32, &str, u64, u64, u64)] = &[
    (0, "F32", 1, 4, 0),            (1, "F16", 1, 2, 0),            (2, "Q4_0", 32, 18, 0),
    (3, "Q4_1", 32, 20, 0),         (6, "Q5_0", 32, 22, 0),         (7, "Q5_1", 32, 24, 0),
    (8, "Q8_0", 32, 34, 0),         (9, "Q8_1", 32, 36, 0),         (10, "Q2_K", 256, 84, 0),
    (11, "Q3_K", 256, 110, 0),      (12, "Q4_K", 256, 144, 0),      (13, "Q5_K", 256, 176, 0),
    (14, "Q6_K", 256, 210, 0),      (15, "Q8_K", 256, 292, 0),      (16, "IQ2_XXS", 256, 66, 0),
    (17, "IQ2_XS", 256, 74, 0),     (18, "IQ3_XXS", 256, 98, 0),    (19, "IQ1_S", 256, 50, 0),
    (20, "IQ4_NL", 32, 18, 0),      (21, "IQ3_S", 256, 110, 0),     (22, "IQ2_S", 256, 82, 0),
    (23, "IQ4_XS", 256, 136, 0),    (24, "I8", 1, 1, 0),            (25, "I16", 1, 2, 0),
    (26, "I32", 1, 4, 0),           (27, "I64", 1, 8, 0),           (28, "F64", 1, 8, 0),
    (29, "IQ1_M", 256, 56, 0),      (30, "BF16", 1, 2, 0),          (31, "Q4_0_4_4", 32, 18, 0),
    (32, "Q4_0_4_8", 32, 18, 0),    (33, "Q4_0_8_8", 32, 18, 0),    (34, "TQ1_0", 256, 54, 0),
    (35, "TQ2_0", 256, 66, 0),      (39, "MXFP4", 32, 17, 0),       (40, "NVFP4", 64, 36, 0),
    (41, "Q1_0", 128, 18, 0),       (42, "Q2_0", 64, 18, 0),        (43, "F8_E4M3", 1, 1, 0),
    (97, "Q8_0_X4", 32, 34, 0),     (98, "Q8_1_X4", 32, 36, 0),     (99, "Q8_2_X4", 32, 36, 0),
    (133, "Q6_0", 32, 26, 0),       (134, "IQ1_BN", 64, 13, 2),     (135, "IQ2_BN", 64, 16, 4),
    (136, "Q8_K64", 64, 68, 0),     (137, "IQ2_K", 256, 76, 0),     (138, "IQ3_K", 256, 110, 0),
    (139, "IQ4_K", 256, 144, 0),    (140, "IQ5_K", 256, 176, 0),    (141, "IQ6_K", 256, 212, 0),
    (144, "IQ4_KS", 256, 136, 4),   (145, "IQ2_KS", 256, 70, 2),    (146, "IQ4_KSS", 256, 128, 4),
    (147, "Q8_K16", 64, 64, 20),    (148, "Q8_K32", 256, 296, 0),   (149, "Q8_KR8", 256, 296, 0),
    (150, "Q8_K128", 128, 140, 0),  (151, "Q8_KV", 32, 32, 8),      (152, "IQ5_KS", 256, 168, 4),
    (153, "IQ2_KT", 256, 68, 4),    (154, "IQ3_KT", 256, 100, 4),   (155, "IQ4_KT", 256, 128, 4),
    (156, "IQ3_KS", 256, 102, 2),   (157, "IQ2_KL", 256, 86, 2),    (158, "IQ1_KT", 256, 56, 4),
    (202, "Q4_0_R8", 32, 18, 0),    (206, "Q5_0_R4", 32, 22, 0),    (208, "Q8_0_R8", 32, 34, 0),
    (210, "Q2_K_R4", 256, 84, 0),   (211, "Q3_K_R4", 256, 110, 0),  (212, "Q4_K_R4", 256, 144, 0),
    (213, "Q5_K_R4", 256, 176, 0),  (214, "Q6_K_R4", 256, 210, 0),  (216, "IQ2_XXS_R4", 256, 66, 0),
    (217, "IQ2_XS_R4", 256, 74, 0), (218, "IQ3_XXS_R4", 256, 98, 0), (219, "IQ1_S_R4", 32, 6, 2),
    (220, "IQ4_NL_R4", 32, 18, 0),  (221, "IQ3_S_R4", 256, 110, 0), (222, "IQ2_S_R4", 256, 82, 0),
    (223, "IQ4_XS_R8", 256, 136, 0), (229, "IQ1_M_R4", 32, 7, 2),    (230, "BF16_R16", 1, 2, 0),
    (233, "Q6_0_R4", 32, 26, 0),    (335, "IQ2_BN_R4", 64, 16, 4),  (337, "IQ2_K_R4", 256, 76, 0),
    (338, "IQ3_K_R4", 256, 110, 0), (339, "IQ4_K_R4", 256, 144, 0), (340, "IQ5_K_R4", 256, 176, 0),
    (344, "IQ4_KS_R4", 256, 136, 4), (352, "IQ5_KS_R4", 256, 168, 4), (353, "MXFP4_R8", 32, 17, 0),
    (397, "Q8_K_R16", 256, 258, 0), (398, "Q8_KV_R8", 32, 32, 4),   (399, "Q8_K_R8", 256, 258, 0),
];

pub(super) struct Type {
    pub name: &'static str,
    block_elements: u64,
    block_bytes: u64,
    row_bytes: u64,
}

/// The bytes of one block of the type with this name, if it is one of ggml's.
pub(crate) fn block_bytes(name: &str) -> Option<usize> {
    TYPES.iter().find(|entry| entry.1 == name).map(|entry| entry.3 as usize)
}

/// The bytes of so many `elements` of the type with this name, if they are whole blocks.
pub(crate) fn row_bytes(name: &str, elements: u64) -> Option<u64> {
    Type::of(TYPES.iter().find(|entry| entry.1 == name)?.0)?.bytes(&[elements])
}

impl Type {
    pub fn of(id: u32) -> Option<Self> {
        let index = TYPES.binary_search_by_key(&id, |entry| entry.0).ok()?;
        let (_, name, block_elements, block_bytes, row_bytes) = TYPES[index];
        Some(Self { name, block_elements, block_bytes, row_bytes })
    }

    pub fn name(id: u32) -> String {
        Self::of(id).map_or_else(|| format!("TYPE_{id}"), |known| known.name.into())
    }

    /// The sizes that a row can have if its last block is partial: up to a block more than a
    /// whole one would take, since a tail may be packed less tightly.
    pub fn tailed_row_bytes(&self, elements: u64) -> Option<Range<u64>> {
        let whole = self.bytes(&[elements - elements % self.block_elements])?;
        Some(whole.checked_add(1)?..whole.checked_add(2 * self.block_bytes)?)
    }

    /// The size of a tensor, unless its rows are not whole blocks or it overflows.
    pub fn bytes(&self, shape: &[u64]) -> Option<u64> {
        let (row, outer) = shape.split_last().unwrap_or((&1, &[]));
        let blocks = row.is_multiple_of(self.block_elements).then(|| row / self.block_elements)?;
        let row = blocks.checked_mul(self.block_bytes)?.checked_add(self.row_bytes)?;
        outer.iter().try_fold(row, |bytes, &length| bytes.checked_mul(length))
    }
}
