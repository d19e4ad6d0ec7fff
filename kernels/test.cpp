// Checks the C library against plain loops. On a machine with no GPU, the CUDA build exits with 77: skipped.

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <random>
#include <vector>

#include "edge_tad_kernels.h"

#ifdef EDGE_TAD_SHIM
static void* allocate(size_t bytes) { return std::malloc(bytes); }
static bool finish(int status) { return status == 0; }
#else
#include <cuda_runtime.h>
static void* allocate(size_t bytes) {
    void* memory = nullptr;
    if (cudaMallocHost(&memory, bytes) != cudaSuccess) std::exit(77);
    return memory;
}
static bool finish(int status) { return status == 0 && cudaDeviceSynchronize() == cudaSuccess; }
#endif

template <class T>
static T* shared(const std::vector<T>& values) {
    T* memory = static_cast<T*>(allocate(values.size() * sizeof(T)));
    std::copy(values.begin(), values.end(), memory);
    return memory;
}

static bool near(double found, double wanted) { return std::abs(found - wanted) <= 1e-5 * wanted; }  // a NaN fails

static bool psnr_matches() {
    const int batch = 2, height = 37, width = 53;
    std::mt19937 random(1);
    std::vector<float> predicted(batch * height * width * 3);
    std::vector<unsigned char> truth(predicted.size());
    for (size_t index = 0; index < truth.size(); ++index) predicted[index] = random() % 2550 / 10.f, truth[index] = random();
    const std::vector<int> boxes = {2, 3, 30, 20, 25, 10, 99, 30, 0, 0, 5, 5, 9, 9, 9, 9};
    const PsnrJob job = {shared(predicted), shared(truth), shared(boxes), nullptr,
                         shared(std::vector<double>(batch * PSNR_TILES * 2)), shared(std::vector<unsigned>(batch)),
                         shared(std::vector<double>(batch * 5)), PSNR_FP32, PSNR_UINT8, height, width, 3, 2};
    if (!finish(edge_tad_masked_psnr(&job, batch, nullptr))) return false;
    for (int frame = 0; frame < batch; ++frame) {
        double error = 0, count = 0;
        for (int index = 0; index < height * width * 3; ++index) {
            const int x = index / 3 % width, y = index / 3 / width, at = frame * height * width * 3 + index;
            const auto holds = [&](const int* box) { return x >= box[0] && y >= box[1] && x < box[2] && y < box[3]; };
            if (holds(&boxes[8 * frame]) || holds(&boxes[8 * frame + 4]))
                error += std::pow(predicted[at] - truth[at], 2), ++count;
        }
        const double* found = job.results + 5 * frame;
        if (!near(found[0], error) || found[1] != count || !near(found[2], 10 * std::log10(65025 * count / error))) return false;
    }
    return true;
}

static bool resampling_matches() {
    const std::vector<unsigned char> bgr = {0, 10, 200, 4, 30, 100, 8, 50, 0, 12, 70, 100};  // 2 x 2
    const std::vector<unsigned char> wanted = {100, 40, 6, 114, 114, 114};  // their mean in RGB, and padding
    const ResampleJob job = {shared(bgr), nullptr, shared(std::vector<unsigned char>(6)), 6, 3, 1,
                             {0, 1, 2, 1, 2, 1.f}, {0, 1, 2, 1, 1, 1.f}, PIXELS_BGR, PIXELS_RGB, 114};
    return finish(edge_tad_resample(&job, nullptr)) && std::equal(wanted.begin(), wanted.end(), job.target);
}

int main() {
    const bool psnr = psnr_matches(), resampling = resampling_matches();
    std::printf("masked PSNR: %s\nresampling: %s\n", psnr ? "right" : "WRONG", resampling ? "right" : "WRONG");
    return !(psnr && resampling);
}
