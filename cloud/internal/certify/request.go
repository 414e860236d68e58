package certify

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"time"

	certificatesv1 "k8s.io/api/certificates/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	typed "k8s.io/client-go/kubernetes/typed/certificates/v1"
)

// A request is looked at less and less often: a cluster may have no signer at all.
const (
	firstPoll   = 100 * time.Millisecond
	longestPoll = 5 * time.Minute
)

// Approve approves a request, with a reason for whoever reads it.
func Approve(ctx context.Context, requests typed.CertificateSigningRequestInterface, csr *certificatesv1.CertificateSigningRequest, why string) error {
	csr.Status.Conditions = []certificatesv1.CertificateSigningRequestCondition{{
		Type: certificatesv1.CertificateApproved, Status: corev1.ConditionTrue, Reason: "MetarelayApproved", Message: why,
	}}
	_, err := requests.UpdateApproval(ctx, csr.Name, csr, metav1.UpdateOptions{})
	return err
}

// AwaitSigned returns a request when it has its certificate, however long that takes. It removes one that the signer refuses.
func AwaitSigned(ctx context.Context, requests typed.CertificateSigningRequestInterface, name string, text []byte) (*certificatesv1.CertificateSigningRequest, error) {
	for began := time.Now(); ; {
		select {
		case <-time.After(min(firstPoll+time.Since(began)/4, longestPoll)):
		case <-ctx.Done():
			return nil, ctx.Err()
		}
		csr, err := requests.Get(ctx, name, metav1.GetOptions{})
		if err != nil {
			return nil, err
		}
		if !bytes.Equal(csr.Spec.Request, text) {
			return nil, errors.New("the node has made another request since")
		}
		for _, condition := range csr.Status.Conditions {
			if condition.Type != certificatesv1.CertificateApproved {
				return nil, errors.Join(fmt.Errorf("the cluster's signer says %s: %s", condition.Type, condition.Message), Remove(ctx, requests, csr))
			}
		}
		if len(csr.Status.Certificate) > 0 {
			return csr, nil
		}
	}
}

// Remove deletes a request, also when ctx has just ended: a node closes its stream as soon as it has its answer.
func Remove(ctx context.Context, requests typed.CertificateSigningRequestInterface, csr *certificatesv1.CertificateSigningRequest) error {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), 2*time.Second)
	defer cancel()
	return requests.Delete(ctx, csr.Name, metav1.DeleteOptions{Preconditions: &metav1.Preconditions{UID: &csr.UID}})
}
