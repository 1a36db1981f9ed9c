/* One small archive, cut at every length, flipped in every byte, and forged with checksums that pass. */
#include "c/served.h"

#include "base/files.h"
#include "store/archive/format.h"

#include <fcntl.h>
#include <unistd.h>

#define TAR_BLOCK 512
#define TAR_SIZE_FIELD 124
#define TAR_CHECKSUM_FIELD 148
#define MOST_BYTES 16384

enum { MANIFEST, ABOUT, IDS, WINDOWED, FULL, TRAILER, MEMBERS };

static char good[MOST_BYTES];
static char bad[MOST_BYTES];
static size_t size;
static struct kv_range members[MEMBERS];

static void write_good_archive(void)
{
    static const struct naive_model model = {
        2, {{0, 1, 4, 4, 3, 0, 0}, {0, 1, 4, 4, 0, 0, 0}}, 5, 1, KV_BF16};
    static const int32_t values[] = {7, 8, 9};
    const kv_extra_key key = {1, {2}};
    kv_token_ids ids = {sizeof ids, values, COUNT(values), &key, 1};
    kv_seq_options options = {sizeof options, .token_ids = &ids};
    struct served served = {.pool = {&model, KV_BF16, 4, "blkhn", 1, 1, 1, 4, 1, 0, {2}}};
    serve(&served, "source", 1);
    assert_ok(kv_client_fill(served.client, "s", model.tokens, 1, &options, NULL));
    assert_ok(kv_client_export(served.client, "s", "s.tar", NULL, NULL));
    stop_serving(&served);
}

static int load_good_archive(void **state)
{
    if (enter_scratch_folder(state) != 0)
        return -1;
    write_good_archive();
    int fd = open("s.tar", O_RDONLY | O_CLOEXEC);
    size = (size_t)read(fd, good, sizeof good);
    close(fd);
    for (size_t i = 0, at = 0; i < MEMBERS; at = kv_round_up(members[i++].end, TAR_BLOCK))
        members[i] =
            (struct kv_range){at + TAR_BLOCK, at + TAR_BLOCK + strtoul(good + at + TAR_SIZE_FIELD, NULL, 8)};
    return size == kv_round_up(members[TRAILER].end, TAR_BLOCK) + (size_t)2 * TAR_BLOCK ? 0 : -1;
}

static kv_status describe(const char *bytes, size_t count)
{
    int fd = open("s.tar", O_WRONLY | O_CREAT | O_CLOEXEC, 0600);
    assert_ok(kv_write_at(fd, bytes, count, 0));
    assert_int_equal(ftruncate(fd, (off_t)count), 0);
    close(fd);
    kv_descriptor *descriptor = NULL;
    kv_status status = kv_file_describe("s.tar", NULL, &descriptor);
    kv_descriptor_free(descriptor);
    return status;
}

static void every_truncation_is_called_that(void **state)
{
    (void)state;
    assert_ok(describe(good, size));
    for (size_t length = sizeof KV_MANIFEST_MEMBER; length < size; length += PICK(1, 2, 3))
        assert_fails(describe(good, length), KV_DAMAGED, "cut short");
    for (size_t length = TAR_BLOCK; length < size; length += TAR_BLOCK)
        assert_fails(describe(good, length), KV_DAMAGED, "cut short");
}

/* A header's checksum may be padded with zeros, spaces or NULs. */
static bool pads_a_checksum(size_t at)
{
    for (size_t i = 0; i < MEMBERS; i++)
        if (at - (members[i].first - TAR_BLOCK + TAR_CHECKSUM_FIELD) < 8)
            return strchr("0 ", good[at]) && strchr("0 ", bad[at]);
    return false;
}

/* But for one that makes the version look like a later one. */
static void every_flipped_bit_is_called_damage(void **state)
{
    (void)state;
    size_t version = (size_t)((char *)memmem(good, size, "\"kv\": ", 6) - good) + 6;
    for (size_t at = 0; at < size; at++) {
        memcpy(bad, good, size);
        bad[at] = (char)(bad[at] ^ 1 << random_below(8));
        kv_status status = describe(bad, size);
        if (status != KV_DAMAGED && !pads_a_checksum(at) && !(at == version && status == KV_UNSUPPORTED))
            fail_msg("byte %zu gives %s: %s", at, kv_status_name(status), status ? kv_last_error() : "");
    }
}

static void bytes_after_the_end_must_be_zeros(void **state)
{
    (void)state;
    assert_ok(describe(good, size + 3));
    memcpy(bad, good, sizeof bad);
    bad[size + 2] = 1;
    assert_fails(describe(bad, size + 3), KV_DAMAGED, "more follows it");
}

/* Replaces text of the same length, and gives the member the checksum that it then has. */
static kv_status forge(size_t member, const char *old, const char *new)
{
    char *start = (char *)memcpy(bad, good, size) + members[member].first;
    size_t bytes = kv_range_length(members[member]);
    char *text = memmem(start, bytes, old, strlen(old));
    char *checksum = memmem(start, bytes, "xxh3-128:", strlen("xxh3-128:"));
    assert_true(text && checksum && strlen(old) == strlen(new));
    memcpy(text, new, strlen(old)); /* NOLINT(bugprone-not-null-terminated-result) */
    memset(checksum + strlen("xxh3-128:"), '0', 32);
    kv_chain_seal(&(struct kv_chain){""}, start, bytes);
    return describe(bad, size);
}

static void a_later_format_is_told_from_damage(void **state)
{
    (void)state;
    assert_fails(forge(MANIFEST, "\"kv\": 1", "\"kv\": 2"), KV_UNSUPPORTED,
                 "kv is 2, but this version reads");
    assert_fails(forge(MANIFEST, "\n \"requires\": [],\n ", "\"requires\":[\"zap\"],"), KV_UNSUPPORTED,
                 "zap");
}

static void members_that_contradict_each_other_are_refused_by_name(void **state)
{
    (void)state;
    assert_fails(forge(MANIFEST, "sequence", "sentence"), KV_INVALID, "holds is \"sentence\"");
    assert_fails(forge(MANIFEST, "\"dtype\"", "\"dtypo\""), KV_INVALID, "dtype is missing");
    assert_fails(forge(ABOUT, "\"id\"", "\"it\""), KV_INVALID, "about.json: seq: id is missing");
    assert_fails(forge(ABOUT, "\"tokens\": 5", "\"tokens\":-5"), KV_INVALID, "tokens is -5");
    assert_fails(forge(ABOUT, "\"token_ids\": 3", "\"token_ids\": 6"), KV_INVALID, "token_ids is 6");
    assert_fails(forge(ABOUT, " 2,\n   0", " 2,\n   1"), KV_INVALID, "do not fit");
    assert_fails(forge(ABOUT, " 2,\n   0", " 2      "), KV_INVALID, "retained_from has 1 entries");
    assert_fails(forge(IDS, "extra_keys", "extra_kegs"), KV_INVALID, "0 extra keys, but about.json says");
    assert_fails(forge(IDS, "I32", "F32"), KV_INVALID, "must be I32 or I64");
    assert_fails(forge(WINDOWED, "\"first_token\":\"2\"", "\"first_token\":\"1\""), KV_INVALID, "must be 2");
    assert_fails(forge(FULL, "layers.1.value", "layers.0.value"), KV_INVALID, "layers.1.value is missing");
    assert_fails(forge(FULL, "[1,5,4]", "[1,4,5]"), KV_INVALID, "layers.1.key is BF16 [1, 4, 5]");
    assert_fails(forge(FULL, "\"BF16\"", " \"F16\""), KV_INVALID, "must be BF16 [1, 5, 4]");
    assert_fails(forge(TRAILER, "\"sequences\": 1", "\"sequences\": 2"), KV_INVALID, "the archive has 1");
}

static void a_member_that_is_whole_but_foreign_breaks_the_chain(void **state)
{
    (void)state;
    assert_fails(forge(ABOUT, "\"s\"", "\"t\""), KV_DAMAGED, "ids.safetensors: the archive is damaged");
    assert_fails(forge(FULL, "}}  ", "} } "), KV_DAMAGED, "from another archive");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_truncation_is_called_that),
        cmocka_unit_test(every_flipped_bit_is_called_damage),
        cmocka_unit_test(bytes_after_the_end_must_be_zeros),
        cmocka_unit_test(a_later_format_is_told_from_damage),
        cmocka_unit_test(members_that_contradict_each_other_are_refused_by_name),
        cmocka_unit_test(a_member_that_is_whole_but_foreign_breaks_the_chain),
    };
    seed_case(0);
    return cmocka_run_group_tests(tests, load_good_archive, leave_scratch_folder);
}
