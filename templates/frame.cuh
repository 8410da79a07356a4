// ---- The launch's arguments, and the way from a job to its memory.

// Tables are indexed by level. At ELEMENT they count pieces.
enum Level { COLUMN, RUN, TENSOR, BLOCK, ROW, ELEMENT, LEVELS };
{% if extents %}
enum Side { ROWS, COLUMNS, SHORT, LONG, SIDES };
{% endif %}

{% include "structs.cuh" %}

// Copies the variables as the last call left them. Nothing writes them before the first barrier.
FN void keep_history(const Frame& frame) {
    if (blockIdx.x != gridDim.x - 1) return;
    for (u32 n = threadIdx.x; n < VARIABLES; n += THREADS) {
        const u32 row = 1 + u64(at<double>(frame.variables, CALLS)) % HISTORY;
        at<double>(frame.variables, row * VARIABLES + n) = at<double>(frame.variables, n);
    }
}

// A team of threads, and the item of level L that it works on.
template <Level L> struct Item {
    const Frame& frame;
    const Call& call;
    const u32 tensor;
    const Record& record;
    const u32 width, lane;
    u32 index;  // within the tensor

    FN Item(const Frame& frame, const Call& call, Job job)
        : frame(frame), call(call), tensor(job.tensor), record(at<Record>(frame.records, job.tensor)),
          width(L == RUN ? THREADS : record.width[L]), lane(threadIdx.x & (width - 1)),
          index(job.index * per_job() + over_width(threadIdx.x)) {}

    FN u32 over_width(u32 n) const { return n >> (31 - __clz(width)); }
    FN u32 per_job() const { return L == ELEMENT ? record.pieces_per_job : over_width(THREADS); }
    FN bool exists() const { return L == RUN || index < record.items[L]; }
    FN u64 grad() const { return UPLOADED ? at<u64>(call.table, tensor) : call.grads[tensor]; }

{% if extents %}
    FN const Extent& extent(u32 block) const { return at<Extent>(frame.extents, u64(record.first[BLOCK]) + 2 * tensor + block); }
    template <Level M> FN u32 start_of(u32 block) const { return M == ROW ? extent(block).row : extent(block).piece; }

{% endif %}
    // The index, within the tensor, of the item of level M that holds this one.
    template <Level M> FN u32 within() const {
{% if extents %}
        if (M == BLOCK && L > BLOCK) {
            u32 low = 0;
            for (u32 high = record.items[BLOCK]; high - low > 1;) {
                const u32 middle = (low + high) / 2;
                if (start_of<L>(middle) <= index) low = middle; else high = middle;
            }
            return low;
        }
{% endif %}
        if (SHARDED && L == ELEMENT && M > TENSOR && M < L) return (record.pieces_before + index) / (record.all_pieces / record.items[M]);
        return M == RUN || M == TENSOR ? 0 : M == L ? index : index / (record.items[L] / record.items[M]);
    }

    template <Level M> FN double& cell_of(u32 cell, u32 item) const {
        return at<double>(frame.cells[M], u64(cell) * frame.items[M] + item);
    }

    template <Level M> FN double& cell(u32 cell) const {
        return cell_of<M>(cell, M == RUN ? 0 : M == TENSOR ? tensor : record.first[M] + within<M>());
    }

    FN double& own_cell(u32 n) const { return cell<L>(n); }

    // The items of the finer level M that this one holds. A tensor without a gradient has pieces only if `always`.
    template <Level M> FN u32 children(bool always = false) const {
        return L == RUN ? frame.items[M] : M == ELEMENT && !always && !grad() ? 0 : before<M>(index + 1) - before<M>(index);
    }

    template <Level M> FN u32 first_child() const { return L == RUN ? 0 : record.first[M] + before<M>(index); }

    // How many items of level M this rank has in the tensor's first n of level L.
    template <Level M> FN u32 before(u32 n) const {
{% if extents %}
        if (L == BLOCK && M > BLOCK) return start_of<M>(n);
{% endif %}
        if (!SHARDED || M != ELEMENT) return n * (record.items[M] / record.items[L]);
        return min(max(n * (record.all_pieces / record.items[L]), record.pieces_before) - record.pieces_before, record.items[M]);
    }

    FN double setting(u32 n) const { return at<double>(frame.settings, n); }
    FN double hyper(u32 n) const { return setting(record.settings + n); }
    FN double& variable(u32 n) const { return at<double>(frame.variables, n); }
    FN double& column(u32 n) const { return at<double>(frame.columns, u64(n) * frame.items[TENSOR] + tensor); }
    FN long long& count() const { return at<long long>(frame.columns, tensor); }
    FN float& state(u32 array) const { return at<float>(pointer(array, 0), index); }

    FN u64 pointer(u32 array, u32 part) const {
        return array == 1 ? grad() : at<u64>(frame.pointers, (u64(tensor) * ARRAYS + array) * 2 + part);
    }
};

// A run of elements. In each turn, the teams of a block take the next few pieces of its job.
struct Piece : Item<ELEMENT> {
    u32 length;
    u64 start;  // its first element
    u64 group;  // its first GROUP, counting a segment's short last group as one
    const volatile u32* job;  // its tensor and its job's index, in shared memory

    FN Piece(const Frame& frame, const Call& call, const volatile u32* job) : Item(frame, call, Job{job[0], job[1]}), job(job) {}

    FN bool locate(u32 turn) {
        index += turn * over_width(THREADS);
        if (turn * over_width(THREADS) >= per_job() || !exists()) return false;
        place();
        return true;
    }

    FN void place() {
        const u32 segment = index / record.pieces_per_segment;
        const u64 offset = u64(index - segment * record.pieces_per_segment) * PIECE;
        length = u32(min(record.segment - offset, u64(PIECE)));
        start = segment * record.segment + offset;
        group = segment * ((record.segment + GROUP - 1) / GROUP) + offset / GROUP;
    }

    // Names this tensor in DIVERGED, unless one before it is named there. Positive doubles are ordered as their bits are.
    FN void diverge() const {
        const u64 own = __double_as_longlong(double(job[0] + 1));
        for (u64 expected = 0;;) {
            const u64 found = atomicCAS(&at<u64>(frame.variables, DIVERGED), expected, own);
            if (found == expected || found <= own) return;
            expected = found;
        }
    }

    // Random bits go by an element's index in the whole tensor.
    FN u32 global_start() const { return u32(start) + (SHARDED ? record.elements_before : 0); }

    // The first element of this thread's k-th pack of four after the one at `base`.
    FN u32 pack(u32 base, u32 k) const { return base + k * width * 4; }

    // How many elements of the pack at `i` exist. In a WHOLE piece that is all or none.
    template <bool WHOLE> FN u32 present(u32 i) const { return i >= length ? 0 : WHOLE ? 4 : min(length - i, 4u); }
};
