// ---- The buffer that the host adds over all ranks between two kernels.

// A value has one slot, or one for each rank. A slot has an entry for every item of the level.
template <Level L> FN double& shared_entry(const Item<L>& item, u64 start, u32 slot) {
    return at<double>(item.frame.shared, start + u64(slot) * item.frame.items[L] + item.record.first[L] + item.index);
}

template <Level L> FN void post(const Item<L>& item, u64 start, u32 slots, double value) {
    for (u32 slot = 0; slot < slots; ++slot) shared_entry(item, start, slot) = slots == 1 || slot == item.record.rank ? value : 0;
}

template <Level L> FN double collect(const Item<L>& item, u64 start, u32 slots) {
    double value = shared_entry(item, start, 0);
    for (u32 slot = 1; slot < slots; ++slot) value = AbsMax::merge(value, shared_entry(item, start, slot));
    return value;
}
