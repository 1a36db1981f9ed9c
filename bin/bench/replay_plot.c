/* Draws hit rate against the size of the cache as one SVG file that needs no other. */
#include "bench/replay.h"
#include "common/cli.h"
#include "common/table.h"

#include <errno.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { WIDTH = 860, HEIGHT = 520, LEFT = 72, RIGHT = 816, TOP = 116, BOTTOM = 452 };
enum { LEGEND_Y = 88, LEGEND_PITCH = 186, SIZE_LABEL_WIDTH = 68, RATE_LABEL_WIDTH = 46 };
enum { MOST_RATE_STEPS = 8, LONGEST_NAME = 40 };

#define INK "#1f2933"
#define FAINT_INK "#616e7c"
#define GRID "#e4e7eb"

enum curve { OPTIMUM, LRU, POLICY };

/* They differ in dashes too, for print and for those who see few colours. */
static const char *const strokes[] = {
    [OPTIMUM] = "stroke='#7b8794' stroke-width='1.5' stroke-dasharray='2 4'",
    [LRU] = "stroke='#d55e00' stroke-width='2' stroke-dasharray='7 5'",
    [POLICY] = "stroke='#0072b2' stroke-width='2.5'",
};
static const char ceiling_stroke[] = "stroke='#9aa5b1' stroke-width='1'";

struct plot {
    FILE *file;
    const struct replay_sweep *sweep;
    double rate_step;
    int rate_steps;
};

static double rate_on(const struct replay_point *point, enum curve curve)
{
    return curve == OPTIMUM ? point->optimal_hit_rate : curve == LRU ? point->lru_hit_rate : point->hit_rate;
}

static double x_of(const struct plot *plot, size_t index)
{
    const struct replay_point *points = plot->sweep->points;
    double span = log((double)points[plot->sweep->count - 1].blocks / points[0].blocks);
    double part = span > 0 ? log((double)points[index].blocks / points[0].blocks) / span : 0.5;
    return LEFT + SIZE_LABEL_WIDTH / 2.0 + part * (RIGHT - LEFT - SIZE_LABEL_WIDTH);
}

static double y_of(const struct plot *plot, double rate)
{
    return BOTTOM - rate / (plot->rate_step * plot->rate_steps) * (BOTTOM - TOP);
}

static struct cell size_label(const struct replay_sweep *sweep, const struct replay_point *point)
{
    return sweep->block_bytes > 0 ? size_cell(point->bytes) : count_cell(point->blocks);
}

/* The end of a path, with a question mark for each byte that is not printable ASCII. */
static void write_name(FILE *file, const char *path)
{
    size_t length = strlen(path);
    while (length > 1 && path[length - 1] == '/')
        length--;
    size_t first = length;
    while (first > 0 && length - first < LONGEST_NAME &&
           (path[first - 1] != '/' || strncmp(path + first, "config.json", length - first) == 0))
        first--;

    for (size_t i = first; i < length; i++) {
        unsigned char byte = (unsigned char)path[i];
        fprintf(file, strchr("<>&", byte) ? "&#%d;" : "%c", byte >= ' ' && byte <= '~' ? byte : '?');
    }
}

static void draw_heading(const struct plot *plot)
{
    const struct replay_sweep *sweep = plot->sweep;
    fprintf(plot->file, "<text x='%d' y='34' font-size='19' font-weight='bold'>Prefix cache hit rate", LEFT);
    if (sweep->model) {
        fputs(" for ", plot->file);
        write_name(plot->file, sweep->model);
    }
    fprintf(plot->file, "</text>\n<text x='%d' y='56' fill='" FAINT_INK "'>", LEFT);
    write_name(plot->file, sweep->trace->name);
    fprintf(plot->file, ": %s requests, in blocks of %s tokens",
            count_cell((double)sweep->trace->requests).text, count_cell(sweep->trace->block_tokens).text);
    if (sweep->block_bytes > 0)
        fprintf(plot->file, " (%s)", size_cell(sweep->block_bytes).text);
    fputs("</text>\n", plot->file);
}

static void draw_key(const struct plot *plot, int place, const char *stroke, const char *label)
{
    int x = LEFT + place * LEGEND_PITCH;
    fprintf(plot->file, "<path d='M%d %dh31' %s/><text x='%d' y='%d'>%s</text>\n", x, LEGEND_Y - 4, stroke,
            x + 39, LEGEND_Y, label);
}

static void draw_legend(const struct plot *plot, bool has_baseline)
{
    char unlimited[32];
    snprintf(unlimited, sizeof unlimited, "unlimited: %.1f%%", 100 * plot->sweep->unlimited_hit_rate);
    int place = 0;
    draw_key(plot, place++, strokes[POLICY], has_baseline ? plot->sweep->policy : "LRU");
    if (has_baseline)
        draw_key(plot, place++, strokes[LRU], "LRU");
    draw_key(plot, place++, strokes[OPTIMUM], "offline optimum");
    draw_key(plot, place, ceiling_stroke, unlimited);
}

static void draw_rate_axis(const struct plot *plot)
{
    for (int step = 0; step <= plot->rate_steps; step++) {
        double y = y_of(plot, step * plot->rate_step);
        fprintf(plot->file, "<path d='M%d %.1fH%d' stroke='%s'/>", LEFT, y, RIGHT, step ? GRID : FAINT_INK);
        fprintf(plot->file, "<text x='%d' y='%.1f' text-anchor='end' fill='" FAINT_INK "'>%g%%</text>\n",
                LEFT - 8, y + 4, 100 * step * plot->rate_step);
    }
    fprintf(plot->file,
            "<text transform='translate(22 %d) rotate(-90)' text-anchor='middle'>"
            "Input tokens found cached</text>\n",
            (TOP + BOTTOM) / 2);
}

static void draw_size_axis(const struct plot *plot)
{
    double labelled = -INFINITY;
    for (size_t i = 0; i < plot->sweep->count; i++) {
        double x = x_of(plot, i);
        if (x - labelled < SIZE_LABEL_WIDTH)
            continue;
        labelled = x;
        fprintf(plot->file, "<path d='M%.1f %dv5' stroke='" FAINT_INK "'/>", x, BOTTOM);
        fprintf(plot->file, "<text x='%.1f' y='%d' text-anchor='middle' fill='" FAINT_INK "'>%s</text>\n", x,
                BOTTOM + 21, size_label(plot->sweep, &plot->sweep->points[i]).text);
    }
    fprintf(plot->file, "<text x='%d' y='%d' text-anchor='middle'>%s (logarithmic)</text>\n",
            (LEFT + RIGHT) / 2, BOTTOM + 48,
            plot->sweep->block_bytes > 0 ? "Cache memory over all ranks" : "Blocks in the cache");
}

static void draw_curve(const struct plot *plot, enum curve curve)
{
    /* One size alone makes a short level line. */
    bool is_alone = plot->sweep->count == 1;
    fputs("<path d='", plot->file);
    for (size_t i = 0; i < plot->sweep->count; i++)
        fprintf(plot->file, "%c%.1f %.1f", i ? 'L' : 'M', x_of(plot, i),
                y_of(plot, rate_on(&plot->sweep->points[i], curve)));
    fprintf(plot->file, "%s' fill='none' stroke-linejoin='round' %s/>\n", is_alone ? "m-40 0h80" : "",
            strokes[curve]);
}

/* A dot tells all its figures when the pointer rests on it. */
static void draw_dots(const struct plot *plot)
{
    double labelled = -INFINITY;
    for (size_t i = 0; i < plot->sweep->count; i++) {
        const struct replay_point *point = &plot->sweep->points[i];
        double x = x_of(plot, i);
        double y = y_of(plot, point->hit_rate);
        fprintf(plot->file,
                "<circle cx='%.1f' cy='%.1f' r='4.5' fill='#0072b2' stroke='white' stroke-width='1.5'>"
                "<title>%s: %.1f%%; LRU %.1f%%; optimum %.1f%%</title></circle>\n",
                x, y, size_label(plot->sweep, point).text, 100 * point->hit_rate, 100 * point->lru_hit_rate,
                100 * point->optimal_hit_rate);
        if (x - labelled < RATE_LABEL_WIDTH)
            continue;
        labelled = x;
        for (int is_halo = 1; is_halo >= 0; is_halo--)
            fprintf(plot->file,
                    "<text x='%.1f' y='%.1f' text-anchor='middle' font-size='12' font-weight='bold' %s>"
                    "%.1f%%</text>\n",
                    x - 8, y - 11,
                    is_halo ? "stroke='white' stroke-width='4' stroke-linejoin='round'" : "fill='#0072b2'",
                    100 * point->hit_rate);
    }
}

/* Leaves room above the highest rate for its label. */
static void choose_rate_steps(struct plot *plot)
{
    static const double steps[] = {0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2};
    double highest = fmin(1, 1.05 * plot->sweep->unlimited_hit_rate);
    const double *step = steps;
    while (*step * MOST_RATE_STEPS < highest)
        step++;
    plot->rate_step = *step;
    plot->rate_steps = (int)fmax(1, ceil(highest / *step));
}

static void draw(struct plot *plot)
{
    bool has_baseline = strcmp(plot->sweep->policy, "lru") != 0;
    choose_rate_steps(plot);
    fprintf(plot->file,
            "<svg xmlns='http://www.w3.org/2000/svg' width='%d' height='%d' viewBox='0 0 %d %d' role='img' "
            "font-family='Helvetica, Arial, sans-serif' font-size='13' fill='" INK "'>\n"
            "<desc>Prefix cache hit rate against the size of the cache</desc>\n"
            "<rect width='%d' height='%d' fill='white'/>\n",
            WIDTH, HEIGHT, WIDTH, HEIGHT, WIDTH, HEIGHT);
    draw_heading(plot);
    draw_legend(plot, has_baseline);
    draw_rate_axis(plot);
    draw_size_axis(plot);
    fprintf(plot->file, "<path d='M%d %.1fH%d' %s/>\n", LEFT, y_of(plot, plot->sweep->unlimited_hit_rate),
            RIGHT, ceiling_stroke);
    draw_curve(plot, OPTIMUM);
    if (has_baseline)
        draw_curve(plot, LRU);
    draw_curve(plot, POLICY);
    draw_dots(plot);
    fputs("</svg>\n", plot->file);
}

int plot_sweep(const struct replay_sweep *sweep, const char *path)
{
    bool is_piped = strcmp(path, "-") == 0;
    struct plot plot = {.file = is_piped ? stdout : fopen(path, "we"), .sweep = sweep};
    if (plot.file) {
        draw(&plot);
        bool has_failed = ferror(plot.file);
        if (is_piped || (fclose(plot.file) == 0 && !has_failed))
            return EXIT_SUCCESS;
    }
    complain("cannot write %s: %s", path, strerror(errno));
    return EXIT_CANNOT;
}
