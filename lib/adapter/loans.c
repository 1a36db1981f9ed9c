/* Memory for the tensors whose values do not lie in their files as they do in the pages. */
#include "adapter/contents.h"

#include "base/files.h"
#include "base/numbers.h"

#include <stdlib.h>
#include <string.h>

#define TILE_ROWS 128

struct kv_loan {
    struct kv_loan *next;
    char bytes[];
};

static kv_status lend(kv_adapter *adapter, uint64_t bytes, char **memory)
{
    struct kv_loan *loan = malloc(kv_add(sizeof *loan, bytes));
    if (!loan)
        return kv_fail_memory();
    loan->next = adapter->loans;
    adapter->loans = loan;
    *memory = loan->bytes;
    return KV_OK;
}

void kv_adapter_end_loans(kv_adapter *adapter)
{
    while (adapter->loans) {
        struct kv_loan *loan = adapter->loans;
        adapter->loans = loan->next;
        free(loan);
    }
}

kv_status kv_adapter_borrow(kv_adapter *adapter, uint32_t file, uint64_t offset, uint64_t bytes,
                            char **memory)
{
    KV_TRY(lend(adapter, bytes, memory));
    return kv_read_at(adapter->files[file].fd, *memory, bytes, offset);
}

void kv_gather_values(const char *from, size_t step, char *to, size_t count, size_t width)
{
    if (step == 1)
        memcpy(to, from, count * width);
    else if (width == 2)
        for (size_t i = 0; i < count; i++)
            memcpy(to + 2 * i, from + 2 * i * step, 2);
    else
        for (size_t i = 0; i < count; i++)
            memcpy(to + 4 * i, from + 4 * i * step, 4);
}

/* A tile stays in the core's cache until each of its columns has been taken. */
kv_status kv_adapter_borrow_transposed(kv_adapter *adapter, uint32_t file, uint64_t offset, uint64_t rows,
                                       uint64_t columns, unsigned width, char **memory)
{
    KV_TRY(lend(adapter, rows * columns * width, memory));
    char *tile = malloc(TILE_ROWS * columns * width);
    kv_status status = tile ? KV_OK : kv_fail_memory();
    for (uint64_t row = 0; row < rows && !status; row += TILE_ROWS) {
        uint64_t count = kv_min(TILE_ROWS, rows - row);
        status = kv_read_at(adapter->files[file].fd, tile, count * columns * width,
                            offset + row * columns * width);
        for (uint64_t column = 0; column < columns && !status; column++)
            kv_gather_values(tile + column * width, columns, *memory + (column * rows + row) * width, count,
                             width);
    }
    free(tile);
    return status;
}
