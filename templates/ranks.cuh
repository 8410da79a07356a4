// ---- The buffer that the host adds over all ranks between two kernels.

// A value has one lane, or one for each rank. A lane has an entry for every item of the level.
template <Level L> FN double& shared_entry(const Item<L>& item, u64 start, u32 lane) {
    return at<double>(item.frame.shared, start + u64(lane) * item.frame.items[L] + item.record.first[L] + item.index);
}

template <Level L> FN void post(const Item<L>& item, u64 start, u32 lanes, double value) {
    for (u32 lane = 0; lane < lanes; ++lane) shared_entry(item, start, lane) = lanes == 1 || lane == item.record.rank ? value : 0;
}

template <Level L> FN double collect(const Item<L>& item, u64 start, u32 lanes) {
    double value = shared_entry(item, start, 0);
    for (u32 lane = 1; lane < lanes; ++lane) value = AbsMax::merge(value, shared_entry(item, start, lane));
    return value;
}
