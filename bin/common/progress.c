#include "common/progress.h"

#include "common/cli.h"
#include "common/table.h"

#include <stdio.h>
#include <unistd.h>

#define BAR_WIDTH 30

static bool is_drawn;

static void draw_bar(double fraction, const char *done, const char *all, const char *unit)
{
    char bar[BAR_WIDTH + 1] = "";
    for (int i = 0; i < BAR_WIDTH; i++)
        bar[i] = fraction * BAR_WIDTH >= i + 1 ? '#' : '.';
    fprintf(stderr, "\r[%s] %3d%%  %s of %s%s\033[K", bar, (int)(100 * fraction), done, all, unit);
    is_drawn = true;
}

static void draw(void *unused, uint64_t done, uint64_t bytes)
{
    (void)unused;
    draw_bar(bytes ? (double)done / (double)bytes : 1, size_cell((double)done).text,
             size_cell((double)bytes).text, "");
}

void show_count_on_a_terminal(size_t done, size_t count, const char *unit)
{
    if (isatty(STDERR_FILENO))
        draw_bar((double)done / (double)count, count_cell((double)done).text, count_cell((double)count).text,
                 unit);
}

void show_progress_on_a_terminal(void)
{
    if (isatty(STDERR_FILENO))
        client_options.progress = draw;
}

void erase_progress(void)
{
    if (is_drawn)
        fputs("\r\033[K", stderr);
    is_drawn = false;
}
