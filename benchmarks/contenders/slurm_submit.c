/* slurm_submit FIRST END: submits a job for each number, in a fraction of the time that as many sbatch commands take. */

#include <slurm/slurm.h>
#include <slurm/slurm_errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

int main(int count, char **words) {
    char name[32], script[64], *environment[] = {"PATH=/usr/bin:/bin"};
    if (count != 3)
        return 2;
    slurm_init(NULL);
    for (int number = atoi(words[1]); number < atoi(words[2]); number++) {
        job_desc_msg_t job;
        submit_response_msg_t *reply;
        snprintf(name, sizeof name, "case-%d", number);
        snprintf(script, sizeof script, "#!/bin/sh\ntrue %d\n", number);
        slurm_init_job_desc_msg(&job);
        job.name = name;
        job.script = script;
        job.environment = environment;
        job.env_size = 1;
        job.work_dir = "/";
        job.std_out = "/dev/null";
        job.user_id = getuid();
        job.group_id = getgid();
        if (slurm_submit_batch_job(&job, &reply) != SLURM_SUCCESS) {
            slurm_perror("slurm_submit");
            return 1;
        }
        slurm_free_submit_response_response_msg(reply);
    }
    return 0;
}
