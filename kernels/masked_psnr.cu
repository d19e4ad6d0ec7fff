// The squared error, count and PSNR of predicted frames over boxes or a mask, in one launch.
// It needs no system header, so that NVRTC, nvcc and the CPU shim all take it as it is.

#include "edge_tad_kernels.h"

static __device__ float widened(unsigned short half) {
    const unsigned exponent = half >> 10 & 31, fraction = half & 1023;
    const float size = exponent == 0 ? fraction * 0x1p-24f
                                     : __uint_as_float((exponent == 31 ? 255 : exponent + 112) << 23 | fraction << 13);
    return half >> 15 ? -size : size;
}

static __device__ float level(const void* image, int type, long long index) {
    if (type == PSNR_UINT8) return static_cast<const unsigned char*>(image)[index];
    if (type == PSNR_FP16) return widened(static_cast<const unsigned short*>(image)[index]);
    return static_cast<const float*>(image)[index];
}

static __device__ float pixel_error(const PsnrJob& job, long long pixel) {
    float error = 0;
    for (long long index = pixel * job.channels; index < (pixel + 1) * job.channels; ++index) {
        const float miss = level(job.predicted, job.predicted_type, index) - level(job.truth, job.truth_type, index);
        error += miss * miss;
    }
    return error;
}

// Always in the same order, which atomic additions would not be. Every thread gets the sum.
static __device__ double block_sum(double value) {
    __shared__ double sums[PSNR_THREADS];
    __syncthreads();
    sums[threadIdx.x] = value;
    __syncthreads();
    for (unsigned reach = blockDim.x / 2; reach; reach /= 2) {
        if (threadIdx.x < reach) sums[threadIdx.x] += sums[threadIdx.x + reach];
        __syncthreads();
    }
    return sums[0];
}

static __device__ int within(int value, int most) { return value < 0 ? 0 : value > most ? most : value; }

static __device__ double box_error(const PsnrJob& job, const int* box, long long first) {
    const int left = within(box[0], job.width), top = within(box[1], job.height);
    const int across = within(box[2], job.width) - left, down = within(box[3], job.height) - top;
    double error = 0;
    for (int index = threadIdx.x; across > 0 && index < across * down; index += blockDim.x)
        error += pixel_error(job, first + (top + index / across) * job.width + left + index % across);
    return block_sum(error);
}

// The grid is (PSNR_TILES + box_count, batch). A block has a power of two threads, up to PSNR_THREADS.
extern "C" __global__ void masked_psnr(const PsnrJob job) {
    const int pixels = job.height * job.width;
    const long long frame = blockIdx.y, first = frame * pixels;
    const int* boxes = job.boxes + frame * job.box_count * 4;
    double* results = job.results + frame * (3 + job.box_count);
    if (blockIdx.x >= PSNR_TILES) {
        const int box = blockIdx.x - PSNR_TILES;
        const double error = box_error(job, boxes + 4 * box, first);
        if (threadIdx.x == 0) results[3 + box] = error;
        return;
    }

    double error = 0, count = 0;
    for (int pixel = blockIdx.x * blockDim.x + threadIdx.x; pixel < pixels; pixel += PSNR_TILES * blockDim.x) {
        const int x = pixel % job.width, y = pixel / job.width;
        bool counts = job.mask && job.mask[first + pixel];
        for (const int* box = boxes; !counts && box < boxes + 4 * job.box_count; box += 4)
            counts = x >= box[0] && y >= box[1] && x < box[2] && y < box[3];
        if (counts) {
            error += pixel_error(job, first + pixel);
            count += job.channels;
        }
    }
    error = block_sum(error);
    count = block_sum(count);

    // Whichever tile finishes last adds them all up, in their own order.
    __shared__ bool last;
    volatile double* partials = job.partials + frame * PSNR_TILES * 2;
    if (threadIdx.x == 0) {
        partials[2 * blockIdx.x] = error;
        partials[2 * blockIdx.x + 1] = count;
        __threadfence();
        last = atomicInc(job.arrivals + frame, PSNR_TILES - 1) == PSNR_TILES - 1;
    }
    __syncthreads();
    if (!last) return;
    error = count = 0;
    for (unsigned tile = threadIdx.x; tile < PSNR_TILES; tile += blockDim.x) {
        error += partials[2 * tile];
        count += partials[2 * tile + 1];
    }
    error = block_sum(error);
    count = block_sum(count);
    if (threadIdx.x == 0) {
        const double highest_db = 60;  // for identical frames, and for a mask with nothing in it
        const double psnr_db = error == 0 ? highest_db : 10 * log10(255.0 * 255.0 * count / error);
        results[0] = error;
        results[1] = count;
        results[2] = psnr_db > highest_db ? highest_db : psnr_db;  // a NaN stays one
    }
}
