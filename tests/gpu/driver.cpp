// Passes for libcuda.so.1. simulation.py supplies the driver's functions, and the kernels are the real ones, on the shim.

#define EDGE_TAD_SHIM
#include "library.cu"

extern "C" {
void* (*find_function)(const char*);

int cuGetProcAddress_v2(const char* name, void** function, int, unsigned long long, int*) {
    *function = find_function(name);
    return 0;
}

size_t job_size(int psnr) { return psnr ? sizeof(PsnrJob) : sizeof(ResampleJob); }

void run_kernel(int psnr, unsigned across, unsigned down, unsigned threads, const void* job) {
    shim::launch(dim3(across, down), threads, [&] {
        psnr ? masked_psnr(*static_cast<const PsnrJob*>(job)) : resample(*static_cast<const ResampleJob*>(job));
    });
}
}
