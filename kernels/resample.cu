// From a camera's BGR, RGB, gray or NV12 picture to a network's input: convert, crop, scale and pad in one pass.
// It needs no system header, so that NVRTC, nvcc and the CPU shim all take it as it is.

#include "edge_tad_kernels.h"

static __device__ float clipped(float value) { return fminf(fmaxf(value, 0.f), 255.f); }

// Adds a share of one source pixel to `sum`: red, green and blue, or the luma alone where that is all there is.
static __device__ void gather(const ResampleJob& job, int y, int x, float share, float* sum) {
    const unsigned char* pixel = job.source + y * job.row_stride + x * job.column_stride;
    float red = *pixel, green = red, blue = red;
    if (job.source_format == PIXELS_NV12 && job.target_format != PIXELS_GRAY) {  // BT.601, as OpenCV has it
        const unsigned char* pair = job.chroma + y / 2 * job.row_stride + x / 2 * 2 * job.column_stride;
        const float luma = 1.164f * fmaxf(*pixel - 16.f, 0.f), u = pair[0] - 128.f, v = pair[job.column_stride] - 128.f;
        red = clipped(luma + 1.596f * v);
        green = clipped(luma - 0.813f * v - 0.391f * u);
        blue = clipped(luma + 2.018f * u);
    } else if (job.source_format == PIXELS_BGR || job.source_format == PIXELS_RGB) {
        green = pixel[job.channel_stride];
        (job.source_format == PIXELS_BGR ? red : blue) = pixel[2 * job.channel_stride];
    }
    sum[0] += share * red;
    sum[1] += share * green;
    sum[2] += share * blue;
}

struct Tent {
    float centre, support;
    int low, high;  // cells, the last left out

    __device__ Tent(const ResampleAxis& axis, int index) : support(axis.support) {
        centre = (index + 0.5f) * axis.cells / axis.size;
        low = static_cast<int>(fmaxf(centre - support + 0.5f, 0.f));
        high = static_cast<int>(fminf(centre + support + 0.5f, static_cast<float>(axis.cells)));
    }

    __device__ float weight(int cell) const { return fmaxf(1.f - fabsf(cell + 0.5f - centre) / support, 0.f); }
};

// Any one-dimensional grid will do.
extern "C" __global__ void resample(const ResampleJob job) {
    const ResampleAxis &across = job.across, &down = job.down;
    const int pixels = down.padded * across.padded;
    for (int pixel = blockIdx.x * blockDim.x + threadIdx.x; pixel < pixels; pixel += gridDim.x * blockDim.x) {
        const int column = pixel % across.padded, row = pixel / across.padded;
        const bool shown = column < across.size && row < down.size;
        const float start = shown ? 0 : job.padding;
        float sum[3] = {start, start, start}, total = shown ? 0 : 1;
        const Tent wide(across, column), tall(down, row);
        for (int y = tall.low * down.cell; shown && y < tall.high * down.cell; ++y) {
            const float row_share = tall.weight(y / down.cell);
            for (int x = wide.low * across.cell; x < wide.high * across.cell; ++x) {
                const float share = row_share * wide.weight(x / across.cell);
                gather(job, down.first * down.cell + y, across.first * across.cell + x, share, sum);
                total += share;
            }
        }
        if (job.target_format == PIXELS_GRAY) {
            const float luma = 0.299f * sum[0] + 0.587f * sum[1] + 0.114f * sum[2];
            job.target[pixel] = static_cast<unsigned char>(clipped(luma / total + 0.5f));
            continue;
        }
        for (int channel = 0; channel < 3; ++channel) {
            const float value = sum[job.target_format == PIXELS_RGB ? channel : 2 - channel];
            job.target[3ll * pixel + channel] = static_cast<unsigned char>(clipped(value / total + 0.5f));
        }
    }
}
