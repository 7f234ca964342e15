// The products of many linears in one launch. Each block finds its group, and runs a plain GEMM's tile on that.
#include "gemm_exact.cuh"
#include "gemm_tensor_core.cuh"
#include "groups.cuh"

struct GroupedGemm {
    // Its matrices hold all groups, and its sizes are one group's, but for the one that varies.
    Gemm all;
    Groups groups;

    template <class Run>
    DEVICE void on_own_tile(int size, bool sums_over_rows, Run run) const {
        const u32 across = (all.columns + size - 1) / size, down = (all.rows + size - 1) / size;
        i64 band = blockIdx.x / across;
        const Group group = sums_over_rows ? groups.at(band / down) : groups.with_band(band, size);
        if (!sums_over_rows && group.length == 0) return;
        Gemm own = all;
        own.left.matrix = group.of(all.left.matrix);
        if (sums_over_rows) {
            own.right.matrix = group.of(all.right.matrix), own.depth = group.length, band %= down;
            own.output = shifted(all.output, group.index * all.rows * all.columns);
            own.earlier = shifted(all.earlier, group.index * all.rows * all.columns);
        } else {
            const i64 height = all.right.rowwise ? all.columns : all.depth;
            own.right.matrix = Group{group.index, group.index * height, height}.of(all.right.matrix);
            own.rows = group.length, band -= group.first_band(size);
            own.output = shifted(all.output, group.start * all.columns);
            own.bias = shifted(all.bias, group.index * all.columns);
        }
        run(own, longlong2{band * size, i64(blockIdx.x % across) * size});
    }
};

#if __CUDA_ARCH__ < 890
WIDE_KERNEL(256, exact, GroupedGemm) {
    a.on_own_tile(EXACT_SIZE, !a.all.left.rowwise, [](const Gemm& own, longlong2 corner) { exact_gemm(own, corner); });
}
#endif

#define GEMM(name, kind, left_rowwise, right_rowwise)                               \
    WIDE_KERNEL(256, name, GroupedGemm) {                                           \
        __shared__ uint4 stages[STAGES][2][CHUNKS];                                 \
        a.on_own_tile(SIZE, !left_rowwise, [&](const Gemm& own, longlong2 corner) { \
            gemm<kind, left_rowwise, right_rowwise>(own, corner, stages);           \
        });                                                                         \
    }

ALL_PRODUCTS
