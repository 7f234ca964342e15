// Written by ptx/refresh: how nvcc lays out the kernels' arguments. Offsets and sizes are in bytes.
pub const ActivationPass: Layout = Layout { size: 408, fields: &[
    Field { name: "emit", offset: 0, size: 320 },
    Field { name: "input", offset: 320, size: 16 },
    Field { name: "grad_output", offset: 336, size: 16 },
    Field { name: "width", offset: 352, size: 8 },
    Field { name: "formula", offset: 360, size: 48 },
] };
pub const AdamWUpdate: Layout = Layout { size: 208, fields: &[
    Field { name: "weights", offset: 0, size: 16 },
    Field { name: "master", offset: 16, size: 16 },
    Field { name: "gradient", offset: 32, size: 16 },
    Field { name: "mean", offset: 48, size: 16 },
    Field { name: "variance", offset: 64, size: 16 },
    Field { name: "mean_scales", offset: 80, size: 16 },
    Field { name: "deviation_scales", offset: 96, size: 16 },
    Field { name: "updates", offset: 112, size: 16 },
    Field { name: "grad_norm", offset: 128, size: 16 },
    Field { name: "grad_scale", offset: 144, size: 16 },
    Field { name: "elements", offset: 160, size: 8 },
    Field { name: "columns", offset: 168, size: 8 },
    Field { name: "first_index", offset: 176, size: 8 },
    Field { name: "learning_rate", offset: 184, size: 4 },
    Field { name: "beta1", offset: 188, size: 4 },
    Field { name: "beta2", offset: 192, size: 4 },
    Field { name: "epsilon", offset: 196, size: 4 },
    Field { name: "weight_decay", offset: 200, size: 4 },
] };
pub const AddAlongAxis: Layout = Layout { size: 96, fields: &[
    Field { name: "terms", offset: 0, size: 16 },
    Field { name: "lookup", offset: 16, size: 48 },
    Field { name: "keys", offset: 64, size: 16 },
    Field { name: "sums", offset: 80, size: 16 },
] };
pub const AddSquares: Layout = Layout { size: 40, fields: &[
    Field { name: "input", offset: 0, size: 16 },
    Field { name: "block_sums", offset: 16, size: 16 },
    Field { name: "elements", offset: 32, size: 8 },
] };
pub const AdvanceLossScale: Layout = Layout { size: 64, fields: &[
    Field { name: "state", offset: 0, size: 16 },
    Field { name: "next_state", offset: 16, size: 16 },
    Field { name: "grad_norm", offset: 32, size: 16 },
    Field { name: "growth_interval", offset: 48, size: 4 },
    Field { name: "min_scale", offset: 52, size: 4 },
    Field { name: "max_scale", offset: 56, size: 4 },
] };
pub const AlphaAndBeta: Layout = Layout { size: 56, fields: &[
    Field { name: "a_scale", offset: 0, size: 16 },
    Field { name: "b_scale", offset: 16, size: 16 },
    Field { name: "beta", offset: 32, size: 8 },
    Field { name: "output", offset: 40, size: 16 },
] };
pub const AmaxEntry: Layout = Layout { size: 24, fields: &[
    Field { name: "amax", offset: 0, size: 16 },
    Field { name: "output_index", offset: 16, size: 8 },
] };
pub const AppendToPages: Layout = Layout { size: 152, fields: &[
    Field { name: "pages", offset: 0, size: 112 },
    Field { name: "key", offset: 112, size: 16 },
    Field { name: "value", offset: 128, size: 16 },
    Field { name: "tokens", offset: 144, size: 8 },
] };
pub const ArrangeScales: Layout = Layout { size: 96, fields: &[
    Field { name: "input", offset: 0, size: 16 },
    Field { name: "line_stride", offset: 16, size: 8 },
    Field { name: "block_stride", offset: 24, size: 8 },
    Field { name: "repeats", offset: 32, size: 8 },
    Field { name: "lines", offset: 40, size: 8 },
    Field { name: "blocks", offset: 48, size: 8 },
    Field { name: "padded_lines", offset: 56, size: 8 },
    Field { name: "padded_blocks", offset: 64, size: 8 },
    Field { name: "arrangement", offset: 72, size: 8 },
    Field { name: "output", offset: 80, size: 16 },
] };
pub const Array: Layout = Layout { size: 16, fields: &[
    Field { name: "data", offset: 0, size: 8 },
    Field { name: "dtype", offset: 8, size: 8 },
] };
pub const Attention: Layout = Layout { size: 1000, fields: &[
    Field { name: "query_layout", offset: 0, size: 64 },
    Field { name: "kv_layout", offset: 64, size: 64 },
    Field { name: "samples", offset: 128, size: 8 },
    Field { name: "query_tokens", offset: 136, size: 8 },
    Field { name: "head_dim_qk", offset: 144, size: 8 },
    Field { name: "head_dim_v", offset: 152, size: 8 },
    Field { name: "is_bottom_right", offset: 160, size: 8 },
    Field { name: "window_left", offset: 168, size: 8 },
    Field { name: "window_right", offset: 176, size: 8 },
    Field { name: "softmax_scale", offset: 184, size: 8 },
    Field { name: "bias_scale", offset: 192, size: 4 },
    Field { name: "soft_cap", offset: 196, size: 4 },
    Field { name: "query", offset: 200, size: 56 },
    Field { name: "key", offset: 256, size: 56 },
    Field { name: "value", offset: 312, size: 56 },
    Field { name: "output", offset: 368, size: 56 },
    Field { name: "softmax_stats", offset: 424, size: 16 },
    Field { name: "alibi_slopes", offset: 440, size: 16 },
    Field { name: "sinks", offset: 456, size: 16 },
    Field { name: "masks", offset: 472, size: 96 },
    Field { name: "bias", offset: 568, size: 48 },
    Field { name: "dropout_rng", offset: 616, size: 24 },
    Field { name: "dropout", offset: 640, size: 16 },
    Field { name: "first_global_sample", offset: 656, size: 8 },
    Field { name: "first_global_head", offset: 664, size: 8 },
    Field { name: "global_heads", offset: 672, size: 8 },
    Field { name: "fault", offset: 680, size: 8 },
    Field { name: "grad_output", offset: 688, size: 56 },
    Field { name: "delta", offset: 744, size: 16 },
    Field { name: "grad_sinks_per_query", offset: 760, size: 16 },
    Field { name: "grad_query", offset: 776, size: 56 },
    Field { name: "grad_key", offset: 832, size: 56 },
    Field { name: "grad_value", offset: 888, size: 56 },
    Field { name: "grad_bias", offset: 944, size: 48 },
    Field { name: "has_fp8_probabilities", offset: 992, size: 8 },
] };
pub const AxisIndices: Layout = Layout { size: 48, fields: &[
    Field { name: "indices", offset: 0, size: 16 },
    Field { name: "count", offset: 16, size: 8 },
    Field { name: "length", offset: 24, size: 8 },
    Field { name: "inner", offset: 32, size: 8 },
    Field { name: "fault", offset: 40, size: 8 },
] };
pub const BalancingLoss: Layout = Layout { size: 80, fields: &[
    Field { name: "tokens_per_expert", offset: 0, size: 16 },
    Field { name: "probability_sums", offset: 16, size: 16 },
    Field { name: "loss", offset: 32, size: 16 },
    Field { name: "grad_probabilities", offset: 48, size: 16 },
    Field { name: "expert_count", offset: 64, size: 8 },
    Field { name: "top_k", offset: 72, size: 8 },
] };
pub const BatchedGemm: Layout = Layout { size: 480, fields: &[
    Field { name: "first", offset: 0, size: 264 },
    Field { name: "count", offset: 264, size: 8 },
    Field { name: "a_matrices", offset: 272, size: 104 },
    Field { name: "b_matrices", offset: 376, size: 104 },
] };
pub const BlockScaledGemm: Layout = Layout { size: 416, fields: &[
    Field { name: "multistage", offset: 0, size: 352 },
    Field { name: "a", offset: 352, size: 32 },
    Field { name: "b", offset: 384, size: 32 },
] };
pub const Broadcast: Layout = Layout { size: 104, fields: &[
    Field { name: "axis_count", offset: 0, size: 8 },
    Field { name: "sizes", offset: 8, size: 48 },
    Field { name: "strides", offset: 56, size: 48 },
] };
pub const BroadcastArray: Layout = Layout { size: 120, fields: &[
    Field { name: "values", offset: 0, size: 16 },
    Field { name: "broadcast", offset: 16, size: 104 },
] };
pub const CastFp4: Layout = Layout { size: 1008, fields: &[
    Field { name: "input", offset: 0, size: 112 },
    Field { name: "rowwise", offset: 112, size: 136 },
    Field { name: "columnwise", offset: 248, size: 136 },
    Field { name: "scale_dtype", offset: 384, size: 8 },
    Field { name: "rounds_scales_down", offset: 392, size: 8 },
    Field { name: "has_square_tiles", offset: 400, size: 8 },
    Field { name: "random", offset: 408, size: 600 },
] };
pub const CastStatistics: Layout = Layout { size: 64, fields: &[
    Field { name: "values", offset: 0, size: 16 },
    Field { name: "restored", offset: 16, size: 16 },
    Field { name: "partial_results", offset: 32, size: 16 },
    Field { name: "elements", offset: 48, size: 8 },
    Field { name: "limit", offset: 56, size: 4 },
] };
pub const ClippingFactor: Layout = Layout { size: 40, fields: &[
    Field { name: "norm", offset: 0, size: 16 },
    Field { name: "output", offset: 16, size: 16 },
    Field { name: "max_norm", offset: 32, size: 4 },
] };
pub const Compressed: Layout = Layout { size: 152, fields: &[
    Field { name: "codes", offset: 0, size: 16 },
    Field { name: "scales", offset: 16, size: 16 },
    Field { name: "center", offset: 32, size: 16 },
    Field { name: "codebooks", offset: 48, size: 16 },
    Field { name: "row_bytes", offset: 64, size: 8 },
    Field { name: "row_scales", offset: 72, size: 8 },
    Field { name: "code", offset: 80, size: 8 },
    Field { name: "group_size", offset: 88, size: 8 },
    Field { name: "has_offsets", offset: 96, size: 8 },
    Field { name: "block_offset", offset: 104, size: 8 },
    Field { name: "group_offset", offset: 112, size: 8 },
    Field { name: "tensor_scales", offset: 120, size: 16 },
    Field { name: "tensor_scale_count", offset: 136, size: 8 },
    Field { name: "first_row", offset: 144, size: 8 },
] };
pub const CompressedGemm: Layout = Layout { size: 416, fields: &[
    Field { name: "gemm", offset: 0, size: 264 },
    Field { name: "weights", offset: 264, size: 152 },
] };
pub const Convert: Layout = Layout { size: 408, fields: &[
    Field { name: "emit", offset: 0, size: 320 },
    Field { name: "input", offset: 320, size: 72 },
    Field { name: "scale_rows", offset: 392, size: 16 },
] };
pub const ConvertAligned: Layout = Layout { size: 336, fields: &[
    Field { name: "emit", offset: 0, size: 320 },
    Field { name: "input", offset: 320, size: 16 },
] };
pub const ConvertGroups: Layout = Layout { size: 376, fields: &[
    Field { name: "emit", offset: 0, size: 320 },
    Field { name: "input", offset: 320, size: 16 },
    Field { name: "groups", offset: 336, size: 40 },
] };
pub const CopyBatch: Layout = Layout { size: 608, fields: &[
    Field { name: "copies", offset: 0, size: 608 },
] };
pub const CountUpdate: Layout = Layout { size: 32, fields: &[
    Field { name: "updates", offset: 0, size: 16 },
    Field { name: "grad_norm", offset: 16, size: 16 },
] };
pub const CrossEntropyBackward: Layout = Layout { size: 152, fields: &[
    Field { name: "logits", offset: 0, size: 16 },
    Field { name: "targets", offset: 16, size: 48 },
    Field { name: "statistics", offset: 64, size: 16 },
    Field { name: "grad_loss", offset: 80, size: 16 },
    Field { name: "grad_log_sum_exp", offset: 96, size: 16 },
    Field { name: "grad_logits", offset: 112, size: 16 },
    Field { name: "rows", offset: 128, size: 8 },
    Field { name: "columns", offset: 136, size: 8 },
    Field { name: "first_class", offset: 144, size: 8 },
] };
pub const CrossEntropyForward: Layout = Layout { size: 144, fields: &[
    Field { name: "logits", offset: 0, size: 16 },
    Field { name: "targets", offset: 16, size: 48 },
    Field { name: "outputs", offset: 64, size: 48 },
    Field { name: "rows", offset: 112, size: 8 },
    Field { name: "columns", offset: 120, size: 8 },
    Field { name: "first_class", offset: 128, size: 8 },
    Field { name: "fault", offset: 136, size: 8 },
] };
pub const CrossEntropyMerge: Layout = Layout { size: 128, fields: &[
    Field { name: "shard_statistics", offset: 0, size: 16 },
    Field { name: "targets", offset: 16, size: 48 },
    Field { name: "outputs", offset: 64, size: 48 },
    Field { name: "rows", offset: 112, size: 8 },
    Field { name: "shards", offset: 120, size: 8 },
] };
pub const CrossEntropyOutputs: Layout = Layout { size: 48, fields: &[
    Field { name: "loss", offset: 0, size: 16 },
    Field { name: "log_sum_exp", offset: 16, size: 16 },
    Field { name: "statistics", offset: 32, size: 16 },
] };
pub const CrossEntropyTargets: Layout = Layout { size: 48, fields: &[
    Field { name: "classes", offset: 0, size: 16 },
    Field { name: "ignore_index", offset: 16, size: 8 },
    Field { name: "total_classes", offset: 24, size: 8 },
    Field { name: "label_smoothing", offset: 32, size: 8 },
    Field { name: "z_loss", offset: 40, size: 8 },
] };
pub const CumulativeSum: Layout = Layout { size: 48, fields: &[
    Field { name: "input", offset: 0, size: 16 },
    Field { name: "output", offset: 16, size: 16 },
    Field { name: "columns", offset: 32, size: 8 },
    Field { name: "is_reversed", offset: 40, size: 1 },
] };
pub const DecodeAttention: Layout = Layout { size: 240, fields: &[
    Field { name: "pages", offset: 0, size: 112 },
    Field { name: "decoding_rows", offset: 112, size: 16 },
    Field { name: "query", offset: 128, size: 16 },
    Field { name: "alibi_slopes", offset: 144, size: 16 },
    Field { name: "sinks", offset: 160, size: 16 },
    Field { name: "output", offset: 176, size: 16 },
    Field { name: "split_results", offset: 192, size: 16 },
    Field { name: "heads", offset: 208, size: 8 },
    Field { name: "window", offset: 216, size: 8 },
    Field { name: "splits", offset: 224, size: 8 },
    Field { name: "scale", offset: 232, size: 4 },
    Field { name: "soft_cap", offset: 236, size: 4 },
] };
pub const Decompress: Layout = Layout { size: 472, fields: &[
    Field { name: "emit", offset: 0, size: 320 },
    Field { name: "input", offset: 320, size: 152 },
] };
pub const Documents: Layout = Layout { size: 24, fields: &[
    Field { name: "offsets", offset: 0, size: 16 },
    Field { name: "count", offset: 16, size: 8 },
] };
pub const Dropout: Layout = Layout { size: 488, fields: &[
    Field { name: "emit", offset: 0, size: 320 },
    Field { name: "input", offset: 320, size: 16 },
    Field { name: "residual", offset: 336, size: 16 },
    Field { name: "philox", offset: 352, size: 24 },
    Field { name: "element_dropout", offset: 376, size: 16 },
    Field { name: "path_dropout", offset: 392, size: 16 },
    Field { name: "tokens", offset: 408, size: 48 },
    Field { name: "first_column", offset: 456, size: 8 },
    Field { name: "documents", offset: 464, size: 24 },
] };
pub const DropoutRate: Layout = Layout { size: 16, fields: &[
    Field { name: "threshold", offset: 0, size: 8 },
    Field { name: "keep_scale", offset: 8, size: 8 },
] };
pub const Elementwise: Layout = Layout { size: 568, fields: &[
    Field { name: "emit", offset: 0, size: 320 },
    Field { name: "first", offset: 320, size: 120 },
    Field { name: "second", offset: 440, size: 120 },
    Field { name: "is_product", offset: 560, size: 1 },
] };
pub const EmbeddingGather: Layout = Layout { size: 96, fields: &[
    Field { name: "table", offset: 0, size: 16 },
    Field { name: "lookup", offset: 16, size: 56 },
    Field { name: "output", offset: 72, size: 16 },
    Field { name: "row_bytes", offset: 88, size: 8 },
] };
pub const EmbeddingIndices: Layout = Layout { size: 56, fields: &[
    Field { name: "indices", offset: 0, size: 16 },
    Field { name: "tokens", offset: 16, size: 8 },
    Field { name: "first_row", offset: 24, size: 8 },
    Field { name: "table_rows", offset: 32, size: 8 },
    Field { name: "vocabulary_size", offset: 40, size: 8 },
    Field { name: "fault", offset: 48, size: 8 },
] };
pub const EmbeddingScatterAdd: Layout = Layout { size: 120, fields: &[
    Field { name: "table", offset: 0, size: 16 },
    Field { name: "lookup", offset: 16, size: 56 },
    Field { name: "rows", offset: 72, size: 16 },
    Field { name: "links", offset: 88, size: 16 },
    Field { name: "columns", offset: 104, size: 8 },
    Field { name: "padding_row", offset: 112, size: 8 },
] };
pub const Emit: Layout = Layout { size: 320, fields: &[
    Field { name: "rows", offset: 0, size: 8 },
    Field { name: "columns", offset: 8, size: 8 },
    Field { name: "dtype", offset: 16, size: 8 },
    Field { name: "dense", offset: 24, size: 16 },
    Field { name: "codes", offset: 40, size: 16 },
    Field { name: "transposed", offset: 56, size: 16 },
    Field { name: "inverse_scale", offset: 72, size: 16 },
    Field { name: "scale_amax", offset: 88, size: 16 },
    Field { name: "target_max", offset: 104, size: 8 },
    Field { name: "block_scaled", offset: 112, size: 144 },
    Field { name: "amax", offset: 256, size: 16 },
    Field { name: "partial_sums", offset: 272, size: 16 },
    Field { name: "swizzled_scales", offset: 288, size: 32 },
] };
pub const Fault: Layout = Layout { size: 8, fields: &[
    Field { name: "record", offset: 0, size: 8 },
] };
pub const FiveProductAttention: Layout = Layout { size: 1920, fields: &[
    Field { name: "hopper", offset: 0, size: 1856 },
    Field { name: "grad_query_sums", offset: 1856, size: 16 },
    Field { name: "parts_added", offset: 1872, size: 16 },
    Field { name: "next_ticket", offset: 1888, size: 16 },
    Field { name: "tiles_per_head", offset: 1904, size: 8 },
] };
pub const Formula: Layout = Layout { size: 48, fields: &[
    Field { name: "gated", offset: 0, size: 8 },
    Field { name: "curve", offset: 8, size: 8 },
    Field { name: "linear", offset: 16, size: 8 },
    Field { name: "cubic", offset: 24, size: 8 },
    Field { name: "limit", offset: 32, size: 8 },
    Field { name: "offset", offset: 40, size: 8 },
] };
pub const Fp4Input: Layout = Layout { size: 112, fields: &[
    Field { name: "values", offset: 0, size: 16 },
    Field { name: "columns", offset: 16, size: 8 },
    Field { name: "groups", offset: 24, size: 40 },
    Field { name: "shards", offset: 64, size: 40 },
    Field { name: "block_length", offset: 104, size: 8 },
] };
pub const Fp4Pass: Layout = Layout { size: 136, fields: &[
    Field { name: "is_wanted", offset: 0, size: 8 },
    Field { name: "codes", offset: 8, size: 16 },
    Field { name: "scales", offset: 24, size: 16 },
    Field { name: "transposed", offset: 40, size: 16 },
    Field { name: "transposed_row_bytes", offset: 56, size: 8 },
    Field { name: "swizzled_scales", offset: 64, size: 16 },
    Field { name: "blocks_per_line", offset: 80, size: 8 },
    Field { name: "amaxes", offset: 88, size: 16 },
    Field { name: "tensor_scales", offset: 104, size: 16 },
    Field { name: "is_padded", offset: 120, size: 8 },
    Field { name: "has_hadamard", offset: 128, size: 8 },
] };
pub const Fp8Attention: Layout = Layout { size: 1920, fields: &[
    Field { name: "hopper", offset: 0, size: 1856 },
    Field { name: "query_scale", offset: 1856, size: 16 },
    Field { name: "key_scale", offset: 1872, size: 16 },
    Field { name: "value_scale", offset: 1888, size: 16 },
    Field { name: "tiles_per_head", offset: 1904, size: 8 },
] };
pub const GatherFromPages: Layout = Layout { size: 168, fields: &[
    Field { name: "pages", offset: 0, size: 112 },
    Field { name: "key", offset: 112, size: 16 },
    Field { name: "value", offset: 128, size: 16 },
    Field { name: "tokens", offset: 144, size: 8 },
    Field { name: "sequence_row", offset: 152, size: 8 },
    Field { name: "first_position", offset: 160, size: 8 },
] };
pub const Gemm: Layout = Layout { size: 264, fields: &[
    Field { name: "a", offset: 0, size: 80 },
    Field { name: "b", offset: 80, size: 80 },
    Field { name: "m", offset: 160, size: 8 },
    Field { name: "n", offset: 168, size: 8 },
    Field { name: "k", offset: 176, size: 8 },
    Field { name: "d", offset: 184, size: 16 },
    Field { name: "previous_d", offset: 200, size: 16 },
    Field { name: "c", offset: 216, size: 16 },
    Field { name: "bias", offset: 232, size: 16 },
    Field { name: "residual", offset: 248, size: 16 },
] };
pub const GemmInput: Layout = Layout { size: 80, fields: &[
    Field { name: "matrix", offset: 0, size: 72 },
    Field { name: "is_k_major", offset: 72, size: 8 },
] };
pub const GroupedGemm: Layout = Layout { size: 304, fields: &[
    Field { name: "stacked", offset: 0, size: 264 },
    Field { name: "groups", offset: 264, size: 40 },
] };
pub const Groups: Layout = Layout { size: 40, fields: &[
    Field { name: "offsets", offset: 0, size: 16 },
    Field { name: "count", offset: 16, size: 8 },
    Field { name: "rows", offset: 24, size: 8 },
    Field { name: "fault", offset: 32, size: 8 },
] };
pub const Heads: Layout = Layout { size: 56, fields: &[
    Field { name: "values", offset: 0, size: 16 },
    Field { name: "first_column", offset: 16, size: 8 },
    Field { name: "head_stride", offset: 24, size: 8 },
    Field { name: "block_stride", offset: 32, size: 8 },
    Field { name: "token_stride", offset: 40, size: 8 },
    Field { name: "heads_per_block", offset: 48, size: 8 },
] };
pub const HistoryEntry: Layout = Layout { size: 72, fields: &[
    Field { name: "amax", offset: 0, size: 16 },
    Field { name: "old_history", offset: 16, size: 16 },
    Field { name: "new_history", offset: 32, size: 16 },
    Field { name: "old_length", offset: 48, size: 8 },
    Field { name: "new_length", offset: 56, size: 8 },
    Field { name: "wants_most_recent", offset: 64, size: 1 },
] };
pub const HopperAttention: Layout = Layout { size: 1856, fields: &[
    Field { name: "query_map", offset: 0, size: 128 },
    Field { name: "key_map", offset: 128, size: 128 },
    Field { name: "value_map", offset: 256, size: 128 },
    Field { name: "grad_output_map", offset: 384, size: 128 },
    Field { name: "attention", offset: 512, size: 1000 },
    Field { name: "emit", offset: 1512, size: 320 },
    Field { name: "is_sequence_first", offset: 1832, size: 8 },
] };
pub const HopperGemm: Layout = Layout { size: 1024, fields: &[
    Field { name: "a_map", offset: 0, size: 128 },
    Field { name: "b_map", offset: 128, size: 128 },
    Field { name: "gemm", offset: 256, size: 264 },
    Field { name: "groups", offset: 520, size: 40 },
    Field { name: "emit", offset: 560, size: 320 },
    Field { name: "epilogue", offset: 880, size: 8 },
    Field { name: "activation", offset: 888, size: 48 },
    Field { name: "preactivation", offset: 936, size: 16 },
    Field { name: "transposed_a", offset: 952, size: 16 },
    Field { name: "accumulation", offset: 968, size: 8 },
    Field { name: "multicasts", offset: 976, size: 8 },
] };
pub const KvPages: Layout = Layout { size: 112, fields: &[
    Field { name: "addresses", offset: 0, size: 16 },
    Field { name: "first_pages", offset: 16, size: 16 },
    Field { name: "positions", offset: 32, size: 16 },
    Field { name: "keys", offset: 48, size: 32 },
    Field { name: "values", offset: 80, size: 32 },
] };
pub const LinkTokens: Layout = Layout { size: 40, fields: &[
    Field { name: "indices", offset: 0, size: 16 },
    Field { name: "links", offset: 16, size: 16 },
    Field { name: "tokens", offset: 32, size: 8 },
] };
pub const Matrix: Layout = Layout { size: 72, fields: &[
    Field { name: "values", offset: 0, size: 16 },
    Field { name: "scales", offset: 16, size: 16 },
    Field { name: "rows", offset: 32, size: 8 },
    Field { name: "columns", offset: 40, size: 8 },
    Field { name: "tile_rows", offset: 48, size: 8 },
    Field { name: "tile_columns", offset: 56, size: 8 },
    Field { name: "scales_per_row", offset: 64, size: 8 },
] };
pub const MeasureFp4: Layout = Layout { size: 144, fields: &[
    Field { name: "input", offset: 0, size: 112 },
    Field { name: "amaxes", offset: 112, size: 16 },
    Field { name: "hadamard_amaxes", offset: 128, size: 16 },
] };
pub const MergeAttention: Layout = Layout { size: 128, fields: &[
    Field { name: "first", offset: 0, size: 32 },
    Field { name: "second", offset: 32, size: 32 },
    Field { name: "merged", offset: 64, size: 32 },
    Field { name: "tokens", offset: 96, size: 8 },
    Field { name: "heads", offset: 104, size: 8 },
    Field { name: "head_dim", offset: 112, size: 8 },
    Field { name: "position_stride", offset: 120, size: 8 },
] };
pub const MergeSplits: Layout = Layout { size: 72, fields: &[
    Field { name: "split_results", offset: 0, size: 16 },
    Field { name: "decoding_rows", offset: 16, size: 16 },
    Field { name: "output", offset: 32, size: 16 },
    Field { name: "heads", offset: 48, size: 8 },
    Field { name: "value_channels", offset: 56, size: 8 },
    Field { name: "splits", offset: 64, size: 8 },
] };
pub const MultistageGemm: Layout = Layout { size: 352, fields: &[
    Field { name: "gemm", offset: 0, size: 264 },
    Field { name: "a", offset: 264, size: 24 },
    Field { name: "b", offset: 288, size: 24 },
    Field { name: "groups", offset: 312, size: 40 },
] };
pub const NextStep: Layout = Layout { size: 32, fields: &[
    Field { name: "step", offset: 0, size: 16 },
    Field { name: "next_step", offset: 16, size: 16 },
] };
pub const NormBackward: Layout = Layout { size: 192, fields: &[
    Field { name: "input", offset: 0, size: 16 },
    Field { name: "norm", offset: 16, size: 32 },
    Field { name: "statistics", offset: 48, size: 16 },
    Field { name: "grad_output", offset: 64, size: 16 },
    Field { name: "grad_residual", offset: 80, size: 16 },
    Field { name: "grad_input", offset: 96, size: 16 },
    Field { name: "partial_dgamma", offset: 112, size: 16 },
    Field { name: "partial_dbeta", offset: 128, size: 16 },
    Field { name: "rows", offset: 144, size: 8 },
    Field { name: "columns", offset: 152, size: 8 },
    Field { name: "rows_per_block", offset: 160, size: 8 },
    Field { name: "threads_per_row", offset: 168, size: 8 },
    Field { name: "workspace", offset: 176, size: 16 },
] };
pub const NormForward: Layout = Layout { size: 440, fields: &[
    Field { name: "emit", offset: 0, size: 320 },
    Field { name: "input", offset: 320, size: 16 },
    Field { name: "norm", offset: 336, size: 32 },
    Field { name: "beta", offset: 368, size: 16 },
    Field { name: "epsilon", offset: 384, size: 4 },
    Field { name: "statistics", offset: 392, size: 16 },
    Field { name: "rows_per_block", offset: 408, size: 8 },
    Field { name: "threads_per_row", offset: 416, size: 8 },
    Field { name: "workspace", offset: 424, size: 16 },
] };
pub const NormSettings: Layout = Layout { size: 32, fields: &[
    Field { name: "gamma", offset: 0, size: 16 },
    Field { name: "gamma_offset", offset: 16, size: 4 },
    Field { name: "is_layer_norm", offset: 20, size: 1 },
    Field { name: "divisor", offset: 24, size: 4 },
] };
pub const PadGroups: Layout = Layout { size: 64, fields: &[
    Field { name: "groups", offset: 0, size: 40 },
    Field { name: "tile_rows", offset: 40, size: 8 },
    Field { name: "padded_offsets", offset: 48, size: 16 },
] };
pub const PageRegion: Layout = Layout { size: 32, fields: &[
    Field { name: "offset", offset: 0, size: 8 },
    Field { name: "dtype", offset: 8, size: 8 },
    Field { name: "kv_heads", offset: 16, size: 8 },
    Field { name: "channels", offset: 24, size: 8 },
] };
pub const PartialAttention: Layout = Layout { size: 32, fields: &[
    Field { name: "output", offset: 0, size: 16 },
    Field { name: "softmax_stats", offset: 16, size: 16 },
] };
pub const PartialSums: Layout = Layout { size: 56, fields: &[
    Field { name: "target", offset: 0, size: 16 },
    Field { name: "terms", offset: 16, size: 16 },
    Field { name: "rows", offset: 32, size: 8 },
    Field { name: "columns", offset: 40, size: 8 },
    Field { name: "should_accumulate", offset: 48, size: 1 },
] };
pub const PartialSumsBatch: Layout = Layout { size: 896, fields: &[
    Field { name: "sums", offset: 0, size: 896 },
] };
pub const PeakLoop: Layout = Layout { size: 32, fields: &[
    Field { name: "sink", offset: 0, size: 16 },
    Field { name: "rounds", offset: 16, size: 8 },
    Field { name: "factor", offset: 24, size: 4 },
] };
pub const Permute: Layout = Layout { size: 376, fields: &[
    Field { name: "emit", offset: 0, size: 320 },
    Field { name: "tokens", offset: 320, size: 16 },
    Field { name: "row_to_slot", offset: 336, size: 16 },
    Field { name: "weights", offset: 352, size: 16 },
    Field { name: "top_k", offset: 368, size: 8 },
] };
pub const PhiloxState: Layout = Layout { size: 24, fields: &[
    Field { name: "key", offset: 0, size: 8 },
    Field { name: "step", offset: 8, size: 16 },
] };
pub const Pointwise: Layout = Layout { size: 432, fields: &[
    Field { name: "operands", offset: 0, size: 360 },
    Field { name: "output", offset: 360, size: 16 },
    Field { name: "rows", offset: 376, size: 8 },
    Field { name: "columns", offset: 384, size: 8 },
    Field { name: "function", offset: 392, size: 8 },
    Field { name: "is_backward", offset: 400, size: 1 },
    Field { name: "constants", offset: 404, size: 8 },
    Field { name: "outcomes", offset: 412, size: 16 },
] };
pub const RandomBytes: Layout = Layout { size: 600, fields: &[
    Field { name: "is_used", offset: 0, size: 8 },
    Field { name: "philox", offset: 8, size: 24 },
    Field { name: "tokens", offset: 32, size: 48 },
    Field { name: "first_group", offset: 80, size: 8 },
    Field { name: "range_ends", offset: 88, size: 256 },
    Field { name: "range_shifts", offset: 344, size: 256 },
] };
pub const ReadyOperand: Layout = Layout { size: 24, fields: &[
    Field { name: "elements", offset: 0, size: 16 },
    Field { name: "row_bytes", offset: 16, size: 8 },
] };
pub const Real: Layout = Layout { size: 8, fields: &[
    Field { name: "value", offset: 0, size: 4 },
] };
pub const ReduceAmaxes: Layout = Layout { size: 3864, fields: &[
    Field { name: "output", offset: 0, size: 16 },
    Field { name: "count", offset: 16, size: 8 },
    Field { name: "entries", offset: 24, size: 3840 },
] };
pub const ReduceTensors: Layout = Layout { size: 208, fields: &[
    Field { name: "partial_result", offset: 0, size: 16 },
    Field { name: "output", offset: 16, size: 16 },
    Field { name: "rows", offset: 32, size: 8 },
    Field { name: "columns", offset: 40, size: 8 },
    Field { name: "input_columns", offset: 48, size: 8 },
    Field { name: "first_column", offset: 56, size: 8 },
    Field { name: "is_max", offset: 64, size: 1 },
    Field { name: "input_count", offset: 72, size: 8 },
    Field { name: "inputs", offset: 80, size: 128 },
] };
pub const RootOfSum: Layout = Layout { size: 40, fields: &[
    Field { name: "block_sums", offset: 0, size: 16 },
    Field { name: "output", offset: 16, size: 16 },
    Field { name: "count", offset: 32, size: 8 },
] };
pub const Rope: Layout = Layout { size: 2296, fields: &[
    Field { name: "input", offset: 0, size: 56 },
    Field { name: "output", offset: 56, size: 16 },
    Field { name: "token_count", offset: 72, size: 8 },
    Field { name: "heads", offset: 80, size: 8 },
    Field { name: "channels", offset: 88, size: 8 },
    Field { name: "pairs", offset: 96, size: 8 },
    Field { name: "is_interleaved", offset: 104, size: 1 },
    Field { name: "tokens", offset: 112, size: 48 },
    Field { name: "documents", offset: 160, size: 24 },
    Field { name: "positions", offset: 184, size: 16 },
    Field { name: "magnitude", offset: 200, size: 4 },
    Field { name: "turns_per_position", offset: 208, size: 2048 },
    Field { name: "angle_table", offset: 2256, size: 16 },
    Field { name: "table_rows", offset: 2272, size: 8 },
    Field { name: "is_inverse", offset: 2280, size: 1 },
    Field { name: "fault", offset: 2288, size: 8 },
] };
pub const RouterBackward: Layout = Layout { size: 152, fields: &[
    Field { name: "choices", offset: 0, size: 96 },
    Field { name: "grad_probabilities", offset: 96, size: 16 },
    Field { name: "grad_weights", offset: 112, size: 16 },
    Field { name: "grad_probabilities_stride", offset: 128, size: 8 },
    Field { name: "grad_logits", offset: 136, size: 16 },
] };
pub const RouterChoices: Layout = Layout { size: 96, fields: &[
    Field { name: "probabilities", offset: 0, size: 16 },
    Field { name: "sigmoid_complements", offset: 16, size: 16 },
    Field { name: "experts", offset: 32, size: 16 },
    Field { name: "weights", offset: 48, size: 16 },
    Field { name: "tokens", offset: 64, size: 8 },
    Field { name: "expert_count", offset: 72, size: 8 },
    Field { name: "top_k", offset: 80, size: 8 },
    Field { name: "scaling_factor", offset: 88, size: 4 },
    Field { name: "is_normalized", offset: 92, size: 1 },
] };
pub const RouterForward: Layout = Layout { size: 168, fields: &[
    Field { name: "logits", offset: 0, size: 16 },
    Field { name: "selection_bias", offset: 16, size: 16 },
    Field { name: "group_scores", offset: 32, size: 16 },
    Field { name: "groups", offset: 48, size: 8 },
    Field { name: "top_groups", offset: 56, size: 8 },
    Field { name: "ranks_by_score", offset: 64, size: 1 },
    Field { name: "choices", offset: 72, size: 96 },
] };
pub const RowParts: Layout = Layout { size: 48, fields: &[
    Field { name: "groups", offset: 0, size: 40 },
    Field { name: "rows_per_weight", offset: 40, size: 8 },
] };
pub const RowShards: Layout = Layout { size: 40, fields: &[
    Field { name: "count", offset: 0, size: 8 },
    Field { name: "repeats", offset: 8, size: 8 },
    Field { name: "long_count", offset: 16, size: 8 },
    Field { name: "long_rows", offset: 24, size: 8 },
    Field { name: "short_rows", offset: 32, size: 8 },
] };
pub const ScaleAndAdd: Layout = Layout { size: 64, fields: &[
    Field { name: "target", offset: 0, size: 16 },
    Field { name: "factor", offset: 16, size: 16 },
    Field { name: "terms", offset: 32, size: 16 },
    Field { name: "elements", offset: 48, size: 8 },
    Field { name: "should_accumulate", offset: 56, size: 1 },
] };
pub const ScoreBroadcast: Layout = Layout { size: 48, fields: &[
    Field { name: "values", offset: 0, size: 16 },
    Field { name: "strides", offset: 16, size: 32 },
] };
pub const SelectionBiasChange: Layout = Layout { size: 48, fields: &[
    Field { name: "tokens_per_expert", offset: 0, size: 16 },
    Field { name: "change", offset: 16, size: 16 },
    Field { name: "expert_count", offset: 32, size: 8 },
    Field { name: "rate", offset: 40, size: 4 },
] };
pub const SequenceLayout: Layout = Layout { size: 64, fields: &[
    Field { name: "length", offset: 0, size: 8 },
    Field { name: "heads", offset: 8, size: 8 },
    Field { name: "position_stride", offset: 16, size: 8 },
    Field { name: "sample_stride", offset: 24, size: 8 },
    Field { name: "cu_seqlens", offset: 32, size: 16 },
    Field { name: "positions_before", offset: 48, size: 8 },
    Field { name: "positions_after", offset: 56, size: 8 },
] };
pub const Signs: Layout = Layout { size: 64, fields: &[
    Field { name: "values", offset: 0, size: 16 },
    Field { name: "bits", offset: 16, size: 16 },
    Field { name: "magnitudes", offset: 32, size: 16 },
    Field { name: "rows", offset: 48, size: 8 },
    Field { name: "columns", offset: 56, size: 8 },
] };
pub const SlotDots: Layout = Layout { size: 88, fields: &[
    Field { name: "tokens", offset: 0, size: 16 },
    Field { name: "sorted_rows", offset: 16, size: 16 },
    Field { name: "slot_to_row", offset: 32, size: 16 },
    Field { name: "output", offset: 48, size: 16 },
    Field { name: "slot_count", offset: 64, size: 8 },
    Field { name: "columns", offset: 72, size: 8 },
    Field { name: "top_k", offset: 80, size: 8 },
] };
pub const SoftmaxBackward: Layout = Layout { size: 64, fields: &[
    Field { name: "output", offset: 0, size: 16 },
    Field { name: "grad_output", offset: 16, size: 16 },
    Field { name: "grad_input", offset: 32, size: 16 },
    Field { name: "columns", offset: 48, size: 8 },
    Field { name: "is_logarithmic", offset: 56, size: 1 },
] };
pub const SoftmaxForward: Layout = Layout { size: 48, fields: &[
    Field { name: "input", offset: 0, size: 16 },
    Field { name: "output", offset: 16, size: 16 },
    Field { name: "columns", offset: 32, size: 8 },
    Field { name: "is_logarithmic", offset: 40, size: 1 },
] };
pub const SortByExpert: Layout = Layout { size: 104, fields: &[
    Field { name: "experts", offset: 0, size: 16 },
    Field { name: "offsets", offset: 16, size: 16 },
    Field { name: "tokens_per_expert", offset: 32, size: 16 },
    Field { name: "row_to_slot", offset: 48, size: 16 },
    Field { name: "slot_to_row", offset: 64, size: 16 },
    Field { name: "slot_count", offset: 80, size: 8 },
    Field { name: "expert_count", offset: 88, size: 8 },
    Field { name: "fault", offset: 96, size: 8 },
] };
pub const StridedCopy: Layout = Layout { size: 152, fields: &[
    Field { name: "from", offset: 0, size: 8 },
    Field { name: "to", offset: 8, size: 8 },
    Field { name: "word_bytes", offset: 16, size: 8 },
    Field { name: "words", offset: 24, size: 8 },
    Field { name: "sizes", offset: 32, size: 40 },
    Field { name: "from_strides", offset: 72, size: 40 },
    Field { name: "to_strides", offset: 112, size: 40 },
] };
pub const SumAxis: Layout = Layout { size: 56, fields: &[
    Field { name: "input", offset: 0, size: 16 },
    Field { name: "output", offset: 16, size: 16 },
    Field { name: "length", offset: 32, size: 8 },
    Field { name: "inner", offset: 40, size: 8 },
    Field { name: "factor", offset: 48, size: 4 },
] };
pub const SwizzledOperand: Layout = Layout { size: 32, fields: &[
    Field { name: "scales", offset: 0, size: 16 },
    Field { name: "line_tiles", offset: 16, size: 8 },
    Field { name: "k_tiles", offset: 24, size: 8 },
] };
pub const TakeAlongAxis: Layout = Layout { size: 96, fields: &[
    Field { name: "input", offset: 0, size: 16 },
    Field { name: "lookup", offset: 16, size: 48 },
    Field { name: "output", offset: 64, size: 16 },
    Field { name: "elements", offset: 80, size: 8 },
    Field { name: "element_bytes", offset: 88, size: 8 },
] };
pub const TensorMap: Layout = Layout { size: 128, fields: &[
    Field { name: "opaque", offset: 0, size: 128 },
] };
pub const Tokens: Layout = Layout { size: 48, fields: &[
    Field { name: "length", offset: 0, size: 8 },
    Field { name: "inner", offset: 8, size: 8 },
    Field { name: "first_position", offset: 16, size: 8 },
    Field { name: "first_sample", offset: 24, size: 8 },
    Field { name: "gap_start", offset: 32, size: 8 },
    Field { name: "gap", offset: 40, size: 8 },
] };
pub const TopKColumns: Layout = Layout { size: 72, fields: &[
    Field { name: "input", offset: 0, size: 16 },
    Field { name: "keys", offset: 16, size: 16 },
    Field { name: "output", offset: 32, size: 16 },
    Field { name: "columns", offset: 48, size: 8 },
    Field { name: "k", offset: 56, size: 8 },
    Field { name: "column_bits", offset: 64, size: 4 },
    Field { name: "value_bits", offset: 68, size: 4 },
] };
pub const TransposeCodes: Layout = Layout { size: 48, fields: &[
    Field { name: "input", offset: 0, size: 16 },
    Field { name: "output", offset: 16, size: 16 },
    Field { name: "rows", offset: 32, size: 8 },
    Field { name: "columns", offset: 40, size: 8 },
] };
pub const TransposeFp4: Layout = Layout { size: 48, fields: &[
    Field { name: "input", offset: 0, size: 16 },
    Field { name: "output", offset: 16, size: 16 },
    Field { name: "rows", offset: 32, size: 8 },
    Field { name: "columns", offset: 40, size: 8 },
] };
pub const TransposeGroups: Layout = Layout { size: 88, fields: &[
    Field { name: "input", offset: 0, size: 16 },
    Field { name: "output", offset: 16, size: 16 },
    Field { name: "columns", offset: 32, size: 8 },
    Field { name: "row_tiles", offset: 40, size: 8 },
    Field { name: "groups", offset: 48, size: 40 },
] };
pub const TransposeValues: Layout = Layout { size: 1024, fields: &[
    Field { name: "attention", offset: 0, size: 1000 },
    Field { name: "output", offset: 1000, size: 16 },
    Field { name: "tiles_per_head", offset: 1016, size: 8 },
] };
pub const Unpermute: Layout = Layout { size: 376, fields: &[
    Field { name: "emit", offset: 0, size: 320 },
    Field { name: "sorted_rows", offset: 320, size: 16 },
    Field { name: "slot_to_row", offset: 336, size: 16 },
    Field { name: "weights", offset: 352, size: 16 },
    Field { name: "top_k", offset: 368, size: 8 },
] };
pub const UpdateHistories: Layout = Layout { size: 4032, fields: &[
    Field { name: "entries", offset: 0, size: 4032 },
] };
pub const Widen: Layout = Layout { size: 272, fields: &[
    Field { name: "operands", offset: 0, size: 272 },
] };
pub const WidenFp4: Layout = Layout { size: 184, fields: &[
    Field { name: "input", offset: 0, size: 72 },
    Field { name: "transposed", offset: 72, size: 16 },
    Field { name: "transposed_row_bytes", offset: 88, size: 8 },
    Field { name: "tensor_scales", offset: 96, size: 16 },
    Field { name: "output", offset: 112, size: 16 },
    Field { name: "parts", offset: 128, size: 48 },
    Field { name: "is_padded", offset: 176, size: 8 },
] };
pub const WidenedOperand: Layout = Layout { size: 136, fields: &[
    Field { name: "input", offset: 0, size: 72 },
    Field { name: "output", offset: 72, size: 16 },
    Field { name: "parts", offset: 88, size: 48 },
] };
