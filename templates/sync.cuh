// ---- Threads that work together: the grid's barrier, the queue of jobs, and reductions by a team.

// The words at `call.sync`. The instructions below name the first two by their offsets.
enum Sync { ARRIVED, ROUND, TICKETS };
enum Wait { NO_WAIT, WAIT };

// Every block arrives. The last one sees all that the others wrote, runs `serial`, and lets them go.
// Waiting needs a cooperative launch; without it, the end of the kernel is the wait.
template <Wait W, class Serial> FN void barrier(const Call& call, Serial serial) {
    __shared__ u32 is_last;
    u32 current = 0;
    __syncthreads();
    if (threadIdx.x == 0) {
        u32 before;
        if (W == WAIT) asm volatile("ld.relaxed.gpu.global.u32 %0, [%1 + 4];" : "=r"(current) : "l"(call.sync) : "memory");
        asm volatile("atom.add.acq_rel.gpu.global.u32 %0, [%1], 1;" : "=r"(before) : "l"(call.sync) : "memory");
        is_last = before == gridDim.x - 1;
    }
    __syncthreads();
    if (is_last) {
        serial();
        __syncthreads();
        if (threadIdx.x == 0) {
            at<u32>(call.sync, ARRIVED) = at<u32>(call.sync, TICKETS) = at<u32>(call.sync, TICKETS + 1) = 0;
            if (W == WAIT) asm volatile("st.release.gpu.global.u32 [%0 + 4], %1;" : : "l"(call.sync), "r"(current + 1) : "memory");
        }
    } else if (W == WAIT && threadIdx.x == 0) {
        for (u32 seen = current; seen == current;) {
            asm volatile("ld.acquire.gpu.global.u32 %0, [%1 + 4];" : "=r"(seen) : "l"(call.sync) : "memory");
        }
    }
    if (W == WAIT) __syncthreads();
}

// Hands a pass's jobs to blocks as they come free. Results do not depend on who gets which.
// Every barrier zeroes both counters; the kernel's last phase, which has none after it, uses the second.
// The whole block calls `first` for a job, and then each team calls `work` for its pieces.
// Where jobs are short, a block asks EARLY for its next one, so that the answer is there in time.
template <u32 COUNTER, bool BACKWARDS, bool EARLY, class Work, class First>
FN void each_piece(const Frame& frame, const Call& call, Work work, First first) {
    // These are read afresh at each use, so that nothing derived from them holds a register in the element loop.
    __shared__ volatile u32 jobs[2][2];
    __shared__ volatile u64 sync;
    const auto draw = [&] { return gridDim.x + atomicAdd(&at<u32>(sync, TICKETS + COUNTER), 1u); };
    const auto post = [&](u32 side, u32 ticket) {
        const u32 count = frame.job_count[ELEMENT];
        const Job job = ticket < count ? at<Job>(frame.jobs[ELEMENT], BACKWARDS ? count - 1 - ticket : ticket) : Job{~0u, 0};
        jobs[side][0] = job.tensor, jobs[side][1] = job.index;
    };
    if (threadIdx.x == 0) sync = call.sync, post(0, blockIdx.x);
    // The low bit of `turn` says which of the two slots has the job.
    for (u32 turn = 0; __syncthreads(), jobs[turn][0] != ~0u;) {
        const u32 next = EARLY && threadIdx.x == 0 ? draw() : 0;
        first(jobs[turn]);
        for (;; turn += 2) {
            Piece piece(frame, call, jobs[turn & 1]);
            if (!piece.locate(turn / 2)) break;
            work(piece);
        }
        turn = ~turn & 1;
        if (threadIdx.x == 0) post(turn, EARLY ? next : draw());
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
