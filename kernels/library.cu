// The C library. With EDGE_TAD_SHIM it is plain C++, and runs the same kernels on the CPU.

#ifdef EDGE_TAD_SHIM
#include "shim.h"
#define LAUNCH(kernel, grid, threads, stream, job) ((void)stream, shim::launch(grid, threads, [&] { kernel(job); }), 0)
#else
#define LAUNCH(kernel, grid, threads, stream, job) \
    (kernel<<<grid, threads, 0, static_cast<cudaStream_t>(stream)>>>(job), cudaGetLastError())
#endif

#include "masked_psnr.cu"
#include "resample.cu"

int edge_tad_masked_psnr(const PsnrJob* job, int batch, void* stream) {
    const dim3 grid(PSNR_TILES + job->box_count, batch);
    return LAUNCH(masked_psnr, grid, PSNR_THREADS, stream, *job);
}

int edge_tad_resample(const ResampleJob* job, void* stream) {
    const dim3 grid((job->down.padded * job->across.padded + RESAMPLE_THREADS - 1) / RESAMPLE_THREADS);
    return LAUNCH(resample, grid, RESAMPLE_THREADS, stream, *job);
}
