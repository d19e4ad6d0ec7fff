// Runs a CUDA kernel on the CPU, for tests: a host thread for each thread of a block, and one block after another.

#pragma once

#include <algorithm>
#include <barrier>
#include <bit>
#include <cmath>
#include <mutex>
#include <thread>
#include <vector>

#define __global__
#define __device__
#define __shared__ static

struct dim3 {
    unsigned x, y;
    dim3(unsigned across = 1, unsigned down = 1) : x(across), y(down) {}
};

inline thread_local dim3 threadIdx, blockIdx;
inline dim3 blockDim, gridDim;

namespace shim {

inline std::barrier<>* together;
inline std::mutex running;

// Our kernels suit any power of two threads, and hundreds of host threads would take seconds at each barrier.
constexpr unsigned MOST_THREADS = 4;

template <class Kernel>
void launch(dim3 grid, unsigned threads, Kernel kernel) {
    const std::lock_guard only(running);
    gridDim = grid;
    blockDim = std::min(threads, MOST_THREADS);
    std::barrier<> barrier(blockDim.x);
    together = &barrier;
    std::vector<std::jthread> pool;
    for (unsigned thread = 0; thread < blockDim.x; ++thread)
        pool.emplace_back([&, thread] {
            threadIdx = thread;
            for (unsigned block = grid.x * grid.y; block--;) {  // backwards, as no order is promised
                blockIdx = dim3(block % grid.x, block / grid.x);
                kernel();
                barrier.arrive_and_wait();
            }
        });
}

}  // namespace shim

inline void __syncthreads() { shim::together->arrive_and_wait(); }
inline void __threadfence() {}  // the barrier between blocks already orders them
inline float __uint_as_float(unsigned bits) { return std::bit_cast<float>(bits); }

inline unsigned atomicInc(unsigned* counter, unsigned highest) {
    const unsigned old = *counter;
    *counter = old >= highest ? 0 : old + 1;
    return old;
}
