// The two plain loops that the benchmark's floor is measured with. A thread takes four vectors.

extern "C" __global__ void read_only(uint4* data, unsigned long long count) {
    const unsigned long long first = 4ull * blockIdx.x * blockDim.x + threadIdx.x;
    unsigned sum = 0;
    #pragma unroll
    for (unsigned k = 0; k < 4; ++k) {
        const uint4 x = __ldcs(data + min(first + k * blockDim.x, count - 1));
        sum += x.x ^ x.y ^ x.z ^ x.w;
    }
    // Almost never true, but the compiler cannot know.
    if (sum == 0x9e3779b9u) data->x = sum;
}

extern "C" __global__ void read_write(uint4* data, unsigned long long count) {
    const unsigned long long first = 4ull * blockIdx.x * blockDim.x + threadIdx.x;
    uint4 x[4];
    #pragma unroll
    for (unsigned k = 0; k < 4; ++k) x[k] = __ldcs(data + min(first + k * blockDim.x, count - 1));
    #pragma unroll
    for (unsigned k = 0; k < 4; ++k) {
        const unsigned long long i = first + k * blockDim.x;
        if (i < count) __stcs(data + i, uint4{x[k].x + 1, x[k].y + 1, x[k].z + 1, x[k].w + 1});
    }
}
