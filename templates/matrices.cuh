// ---- Blocks as matrices.

template <Level L> FN u32 block_of(const Item<L>& item) { return item.record.items[BLOCK] ? item.template within<BLOCK>() : 0; }

// How many of this rank's pieces lie before a block.
template <Level L> FN u32 pieces_before(const Item<L>& item, u32 block) {
{% if extents %}
    return item.extent(block).piece;
{% else %}
    const Record& record = item.record;
    const u32 all = block * (record.all_pieces / max(record.items[BLOCK], 1u));
    return min(max(all, record.pieces_before) - record.pieces_before, record.items[ELEMENT]);
{% endif %}
}
{% if columns %}

// A piece of a row, moved to where its columns lie in an array with an entry for each.
FN Piece at_columns(Piece piece) {
    piece.start = block_of(piece) * piece.record.segment + u64(piece.index % piece.record.pieces_per_segment) * PIECE;
    return piece;
}

// A strip is a job's rows within one block. Its number is the job's plus the block's, which no other strip's is.
// Each thread takes four columns of a strip at a time.
template <class Work> FN void each_strip(Piece piece, Work work) {
    const Record& record = piece.record;
    const u32 job = piece.job[1], packs = u32(record.segment + 3) / 4;
    const u32 begin = job * record.pieces_per_job, end = min(begin + record.pieces_per_job, record.items[ELEMENT]);
    piece.index = begin;
    const u32 first = block_of(piece);
    piece.index = end - 1;
    const u32 count = (block_of(piece) + 1 - first) * packs;
    #pragma unroll 1
    for (u32 n = threadIdx.x; n < count; n += THREADS) {
        const u32 block = first + n / packs, column = n % packs * 4;
        piece.index = max(begin, pieces_before(piece, block)) + column / PIECE;
        work(piece, column % PIECE, min(end, pieces_before(piece, block + 1)), (u64(job) + block) * record.segment + column);
    }
}

// A column's partial results, one for each strip of its block.
struct Strips {
    u64 first;
    u32 count;

    FN Strips(const Item<COLUMN>& item, bool always) {
        const u32 block = block_of(item), begin = pieces_before(item, block), end = pieces_before(item, block + 1);
        const u32 job = begin / item.record.pieces_per_job;
        first = job * item.record.segment + item.index;
        count = begin < end && (always || item.grad()) ? (end - 1) / item.record.pieces_per_job + 1 - job : 0;
    }

    FN double get(const Item<COLUMN>& item, u32 array, u32 n) const {
        return at<double>(item.pointer(array, 0), first + n * item.record.segment);
    }
};
{% endif %}
{% if extents %}

template <Level L> FN double size(const Item<L>& item, Side side) {
    const Extent& own = item.extent(L == BLOCK ? item.index : 0);
    const double rows = (&own)[1].row - own.row, columns = own.columns;
    return side == ROWS ? rows : side == COLUMNS ? columns : side == SHORT ? smaller(rows, columns) : larger(rows, columns);
}

// A piece's share of a square matrix of its block. It is empty if another rank multiplies that block.
FN Piece in_square(Piece piece, Side side) {
    const Extent &own = piece.extent(block_of(piece)), &next = (&own)[1];
    const u64 size = next.squares[side] - own.squares[side], share = (size / GROUP / (next.piece - own.piece) + 1) * GROUP;
    const u64 offset = min((piece.index - own.piece) * share, size);
    piece.start = own.squares[side] + offset;
    piece.length = u32(min(share, size - offset));
    return piece;
}
{% endif %}
