#include "transport/lane.h"

struct kv_lane kv_plain_lane(const struct kv_lane_ops *ops, struct kv_channel *channel, const char *name)
{
    struct kv_lane lane = {ops, channel, "", KV_MOST_CHUNK_PARTS, 1, 1, .needs_checksums = true};
    kv_copy_text(lane.name, sizeof lane.name, name);
    return lane;
}

void kv_lane_close(struct kv_lane **lane)
{
    if (*lane)
        (*lane)->ops->close(*lane);
    *lane = NULL;
}

void kv_lanes_close(struct kv_lane *lanes[KV_LANE_KINDS])
{
    for (int kind = 0; kind < KV_LANE_KINDS; kind++)
        kv_lane_close(&lanes[kind]);
}

kv_status kv_lane_keep_or_close(kv_status status, struct kv_lane *opened, struct kv_lane **lane)
{
    kv_lane_close(status ? &opened : lane);
    if (!status)
        *lane = opened;
    return status;
}
