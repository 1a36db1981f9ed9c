/* The digest of kv-descriptor(5): a sum over rows of a hash that is seeded with the row's logical address.
 * Sums of any parts, taken in any order, add up to the sum of the whole. */
#ifndef KV_DEVICE_DIGEST_H
#define KV_DEVICE_DIGEST_H

#include "device/device.h"
#include "plan/part.h"

struct kv_sums {
    uint64_t all;
    uint64_t unique; /* leaves out layers of which the route's receiver is not the first replica */
};

struct kv_digest_text {
    char text[32];
};

uint64_t kv_hash_on_host(struct kv_hashed_rows rows);

/* Over a segment that lies in host memory. */
uint64_t kv_sum_segment(const struct kv_segment *segment, void *buffer);
uint64_t kv_sum_part(const struct kv_part *part, const kv_layout *model, char *buffer);

/* Over the route's values as the view holds them, converted to the receiver's dtype. */
kv_status kv_sum_route(struct kv_device *device, const struct kv_route *route, const struct kv_view *view,
                       struct kv_deadline deadline, struct kv_sums *sums);

struct kv_digest_text kv_digest_text(uint64_t sum, uint64_t tokens, kv_dtype dtype);

/* As kv_shape_to_json, with a digest unless `sum` is NULL. */
json_t *kv_summed_seq_to_json(const struct kv_shape *shape, const char *id, const uint64_t *sum,
                              kv_dtype dtype);

#endif
