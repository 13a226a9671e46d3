/* Loaded in place of the driver's libcuda.so.1: the two things that autograd asks of CUDA before a backward pass. */

int count; /* of devices; set from Python, once torch has put a device guard that does nothing in place of CUDA's */

signed char device_count(void) __asm__("_ZN3c104cuda12device_countEv"); /* c10::cuda::device_count() */
signed char device_count(void) { return count; }

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) { return *flags = *active = 0; }

/* DDP times its first steps with events. */
int cudaGetDevice(int *device) { return *device = 0; }
int cudaGetDeviceCount(int *devices) { return *devices = count, 0; }
int cudaSetDevice() { return 0; }
int cudaDeviceGetStreamPriorityRange(int *least, int *most) { return *least = *most = 0; }
int cudaStreamIsCapturing(void *stream, int *status) { return *status = 0; }
int cudaEventCreateWithFlags() { return 0; }
int cudaEventRecord() { return 0; }
int cudaEventRecordWithFlags() { return 0; }
int cudaEventQuery() { return 0; }
int cudaThreadExchangeStreamCaptureMode() { return 0; }
int cudaEventSynchronize() { return 0; }
int cudaEventDestroy() { return 0; }
int cudaEventElapsedTime(float *milliseconds) { return *milliseconds = 0; }
