// ---- Threads that work together: the grid's barrier, the queue of jobs, and reductions by a team.

enum Sync { ARRIVED, ROUND, TICKETS };
enum Wait { NO_WAIT, WAIT };

// Every block arrives. The last one sees all that the others wrote, runs `serial`, and lets them go.
// Waiting needs a cooperative launch; without it, the end of the kernel is the wait.
template <Wait W, class Serial> FN void barrier(const Call& call, Serial serial) {
    const u64 arrived = call.sync + 4 * ARRIVED, round = call.sync + 4 * ROUND;
    __shared__ u32 is_last;
    u32 current = 0;
    __syncthreads();
    if (threadIdx.x == 0) {
        u32 before;
        if (W == WAIT) asm volatile("ld.relaxed.gpu.global.u32 %0, [%1];" : "=r"(current) : "l"(round) : "memory");
        asm volatile("atom.add.acq_rel.gpu.global.u32 %0, [%1], 1;" : "=r"(before) : "l"(arrived) : "memory");
        is_last = before == gridDim.x - 1;
    }
    __syncthreads();
    if (is_last) {
        serial();
        __syncthreads();
        if (threadIdx.x == 0) {
            at<u32>(call.sync, ARRIVED) = at<u32>(call.sync, TICKETS) = at<u32>(call.sync, TICKETS + 1) = 0;
            if (W == WAIT) asm volatile("st.release.gpu.global.u32 [%0], %1;" : : "l"(round), "r"(current + 1) : "memory");
        }
    } else if (W == WAIT && threadIdx.x == 0) {
        for (u32 seen = current; seen == current;) {
            asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(seen) : "l"(round) : "memory");
        }
    }
    if (W == WAIT) __syncthreads();
}

// Hands a pass's jobs to blocks as they come free. Results do not depend on who gets which.
// Every barrier zeroes both counters; the kernel's last phase, which has none after it, uses the second.
// Where jobs are short, a block asks EARLY for its next one, so that the answer is there in time.
template <u32 COUNTER, bool BACKWARDS, bool EARLY, class Work> FN void each_job(const Frame& frame, const Call& call, Work work) {
    __shared__ u32 tickets[2];
    const u32 count = frame.job_count[ELEMENT];
    const auto draw = [&] { return gridDim.x + atomicAdd(&at<u32>(call.sync, TICKETS + COUNTER), 1u); };
    for (u32 ticket = blockIdx.x, side = 0; ticket < count; side ^= 1) {
        u32 next = 0;
        if (EARLY && threadIdx.x == 0) next = draw();
        work(at<Job>(frame.jobs[ELEMENT], BACKWARDS ? count - 1 - ticket : ticket));
        if (threadIdx.x == 0) tickets[side] = EARLY ? next : draw();
        __syncthreads();
        ticket = tickets[side];
    }
}

// The lanes of the aligned group of `width` that this thread is in.
FN u32 lanes_of(u32 width) { return width >= 32 ? ~0u : ((1u << width) - 1) << (threadIdx.x & 31 & ~(width - 1)); }

__shared__ double warp_results[REDUCTIONS][THREADS / 32];

// A team is part of a warp, or the whole block. To reduce its n-th value every thread calls `offer`
// and `meet`, lane 0 calls `result`, and every thread calls `meet` again.
template <class Kind> FN double offer(u32 width, u32 n, double value) {
    const u32 lanes = lanes_of(width);
    #pragma unroll 1
    for (u32 distance = min(width, 32u) / 2; distance > 0; distance /= 2) {
        value = Kind::merge(value, __shfl_xor_sync(lanes, value, distance));
    }
    if (width > 32 && threadIdx.x % 32 == 0) warp_results[n][threadIdx.x / 32] = value;
    return value;
}

FN void meet(u32 width) {
    if (width > 32) __syncthreads();
}

template <class Kind> FN double result(u32 width, u32 n, double value) {
    if (width > 32) {
        for (u32 warp = 1; warp < THREADS / 32; ++warp) value = Kind::merge(value, warp_results[n][warp]);
    }
    return value;
}
