// Wrappers for the instructions of sm_90a with which the blocks of a cluster share loads.
#pragma once
#include "hopper.cuh"

// Like `__syncthreads`, for all threads of the cluster.
DEVICE void cluster_sync() {
    asm volatile("barrier.cluster.arrive.aligned;" ::: "memory");
    asm volatile("barrier.cluster.wait.aligned;" ::: "memory");
}

// The same place in the shared memory of the cluster's block `rank`.
DEVICE u32 address_in_block(u32 address, u32 rank) {
    asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
    return address;
}

// One arrival for this thread, at a barrier in any block of the cluster.
DEVICE void arrive_in_cluster(Mbarrier barrier) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(barrier.address) : "memory");
}

// Like `tma_load`, into the same place in both blocks of a cluster of two. Each block's own barrier counts its bytes.
DEVICE void tma_load_multicast(u32 destination, const TensorMap& map, Mbarrier barrier, int column, int row) {
    constexpr u16 BOTH_BLOCKS = 0b11;
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
        " [%0], [%1, {%3,%4,%5}], [%2], %6;" ::"r"(destination),
        "l"(&map), "r"(barrier.address), "r"(column), "r"(row), "r"(0), "h"(BOTH_BLOCKS)
        : "memory");
}
