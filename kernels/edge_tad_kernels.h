// The kernels' arguments, and the C library that launches them. Every pointer in a job is to device memory.

#ifndef EDGE_TAD_KERNELS_H
#define EDGE_TAD_KERNELS_H

enum { PSNR_UINT8 = 0, PSNR_FP16 = 1, PSNR_FP32 = 2 };
enum { PSNR_THREADS = 256, PSNR_TILES = 64 };

typedef struct {
    const void* predicted;      // (batch, height, width, channels), in grey levels
    const void* truth;          // the same shape
    const int* boxes;           // (batch, box_count, 4): left, top, right, bottom; far edges left out
    const unsigned char* mask;  // (batch, height, width), or null. A pixel counts if it is in the mask or in a box
    double* partials;           // (batch, PSNR_TILES, 2), scratch
    unsigned* arrivals;         // (batch), zero before the launch and zero again after it
    double* results;            // (batch, 3 + box_count): error, count, PSNR, and the error in each box
    int predicted_type, truth_type;
    int height, width, channels, box_count;
} PsnrJob;

enum { PIXELS_BGR = 0, PIXELS_RGB = 1, PIXELS_GRAY = 2, PIXELS_NV12 = 3 };
enum { RESAMPLE_THREADS = 256 };

// The source is taken as cells of `cell` pixels. Each output is a tent-weighted mean of the cells near it: a `support`
// of 1 is OpenCV's bilinear filter after halvings, and one of `cells / size` is Pillow's.
typedef struct {
    int first, cells, cell;  // the crop, in cells
    int size, padded;        // of the scaled picture, and of the output that holds it
    float support;
} ResampleAxis;

typedef struct {
    const unsigned char* source;
    const unsigned char* chroma;  // NV12's second plane, with the same strides
    unsigned char* target;        // (down.padded, across.padded, 1 or 3), contiguous
    long long row_stride, column_stride, channel_stride;  // bytes; they may be negative, which turns the picture
    ResampleAxis across, down;
    int source_format, target_format, padding;  // a gray target of NV12 is its luma as it is
} ResampleJob;

#ifndef __CUDACC_RTC__
#ifdef __cplusplus
extern "C" {
#endif

// Each queues one launch on `stream`, a cudaStream_t, and returns a cudaError_t.
int edge_tad_masked_psnr(const PsnrJob* job, int batch, void* stream);
int edge_tad_resample(const ResampleJob* job, void* stream);

#ifdef __cplusplus
}
#endif
#endif
#endif
