// The checksum of runtime/offload/checksum.rs, which tells whether the host's copy of a tensor is still current.

using u64 = unsigned long long;

__device__ __forceinline__ u64 term(u64 word, u64 index) {
    u64 x = word ^ (index + 1) * 0x9e3779b97f4a7c15ull;
    x = (x ^ x >> 32) * 0xd6e8feb86659fd93ull;
    x = (x ^ x >> 32) * 0xd6e8feb86659fd93ull;
    return x ^ x >> 32;
}

// Adds the checksum of `count` 16-bit entries to `*sum`.
extern "C" __global__ void checksum(const unsigned short* data, u64 count, u64* sum) {
    const bool is_aligned = u64(data) % 8 == 0;
    u64 own = 0;
    #pragma unroll 4
    for (u64 i = u64(blockIdx.x) * blockDim.x + threadIdx.x; 4 * i < count; i += u64(gridDim.x) * blockDim.x) {
        u64 word = 0;
        if (is_aligned && 4 * i + 4 <= count) {
            word = reinterpret_cast<const u64*>(data)[i];
        } else {
            for (unsigned e = 0; e < 4; ++e) word |= 4 * i + e < count ? u64(data[4 * i + e]) << 16 * e : 0;
        }
        own += term(word, i);
    }
    for (unsigned distance = 16; distance > 0; distance /= 2) own += __shfl_xor_sync(~0u, own, distance);
    if (threadIdx.x % 32 == 0) atomicAdd(sum, own);
}
