/* How a card runs: one client at a time, round-robin, preempted in mid-kernel. The streams of the
 * resident client run side by side and share its speed. */
#include "node.h"

#define FOR_EACH_ACTIVE(stream, client)                                                            \
    for (uint64_t left = (client)->active, stream;                                                 \
         left && ((stream) = __builtin_ctzll(left), true); left &= left - 1)

static int64_t least(int64_t a, int64_t b) {
    return a < b ? a : b;
}

static struct sim_op *head(const struct sim_card *card, const struct sim_client *client,
                           uint32_t stream) {
    return client_op(card, client, stream, client->streams[stream].finished);
}

static bool blocked(const struct sim_client *client, const struct sim_op *op) {
    if (op->kind == SIM_OP_WAIT)
        return client->streams[op->other].finished < (uint64_t)op->value;
    return op->kind == SIM_OP_HOST && !op->value;
}

static bool runnable(const struct sim_card *card, const struct sim_client *client) {
    FOR_EACH_ACTIVE (stream, client)
        if (!blocked(client, head(card, client, stream)))
            return true;
    return false;
}

static bool complete(const struct sim_client *client, struct sim_op *op) {
    if (op->kind == SIM_OP_ARRIVE) {
        __atomic_add_fetch(&node->meetings[op->other], 1, __ATOMIC_SEQ_CST);
        op->kind = SIM_OP_MEET;
    }
    if (op->kind == SIM_OP_MEET)
        return __atomic_load_n(&node->meetings[op->other], __ATOMIC_SEQ_CST) >= op->value;
    if (op->kind == SIM_OP_WORK || op->kind == SIM_OP_MARK)
        return op->value <= 0;
    return !blocked(client, op);
}

static void retire(struct sim_card *card, struct sim_client *client) {
    for (bool progress = true; progress;) {
        progress = false;
        FOR_EACH_ACTIVE (stream, client) {
            struct sim_stream *queue = &client->streams[stream];
            while (queue->finished < queue->queued &&
                   complete(client, head(card, client, stream))) {
                head(card, client, stream)->finished_at = card->time;
                queue->finished++;
                progress = true;
            }
            if (queue->finished == queue->queued)
                client->active &= ~((uint64_t)1 << stream);
        }
    }
}

/* Runs the client until `until` or the end of one of its operations. */
static void run(struct sim_card *card, struct sim_client *client, int64_t until) {
    struct sim_op *timed[SIM_MAX_STREAMS];
    int64_t count = 0, shortest = INT64_MAX;
    bool busy = false;
    FOR_EACH_ACTIVE (stream, client) {
        struct sim_op *op = head(card, client, stream);
        busy |= op->kind == SIM_OP_WORK || op->kind == SIM_OP_MEET;
        if (op->kind == SIM_OP_WORK || op->kind == SIM_OP_MARK) {
            timed[count++] = op;
            shortest = least(shortest, op->value);
        }
    }
    int64_t step = count ? least(until - card->time, shortest * count) : until - card->time;
    for (int64_t i = 0; i < count; i++)
        timed[i]->value -= (step + count / 2) / count;
    if (busy) {
        client->busy_ns += step;
        card->busy_ns += step;
    }
    card->time += step;
    retire(card, client);
}

/* Gives the card to the next client with work, which may be the resident one again. */
static bool rotate(struct sim_card *card) {
    for (uint32_t step = 1; step <= card->clients_used; step++) {
        uint32_t next = (card->resident + step) % card->clients_used;
        if (runnable(card, &card->clients[next])) {
            card->switch_ends = card->time + (next == card->resident ? 0 : node->model.switch_ns);
            card->slice_ends = card->switch_ends + node->model.slice_ns;
            card->resident = next;
            return true;
        }
    }
    card->slice_ends = card->time;
    return false;
}

static void sample(uint32_t percent[2], uint64_t busy, uint64_t *busy_at_sample) {
    int64_t period = node->model.sample_ns;
    percent[0] = percent[1];
    percent[1] = least(100, ((int64_t)(busy - *busy_at_sample) * 100 + period / 2) / period);
    *busy_at_sample = busy;
}

static void take_samples(struct sim_card *card) {
    sample(card->percent, card->busy_ns, &card->busy_at_sample);
    for (struct sim_client *c = card->clients; c < card->clients + card->clients_used; c++)
        sample(c->percent, c->busy_ns, &c->busy_at_sample);
    card->sampled_at = card->time;
}

void card_advance(struct sim_card *card, int64_t now) {
    while (card->time < now) {
        int64_t next_sample = card->sampled_at + node->model.sample_ns;
        int64_t until = least(now, next_sample);
        struct sim_client *resident = &card->clients[card->resident];
        if (card->time >= next_sample) {
            take_samples(card);
        } else if (card->time < card->switch_ends) {
            card->time = least(until, card->switch_ends);
        } else if (card->time >= card->slice_ends || !runnable(card, resident)) {
            if (!rotate(card))
                card->time = until;
        } else {
            retire(card, resident);
            if (runnable(card, resident))
                run(card, resident, least(until, card->slice_ends));
        }
    }
}
