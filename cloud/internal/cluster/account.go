package cluster

import (
	"context"
	"fmt"
	"strings"
	"time"

	"golang.org/x/oauth2"
	authenticationv1 "k8s.io/api/authentication/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/validation"
	typedcorev1 "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/transport"
	"k8s.io/klog/v2"
)

const (
	accountTokenLife = time.Hour
	// accountRetry is how long the last token serves on after a failed renewal. Every request waits for a renewal.
	accountRetry = 30 * time.Second
)

// CheckServiceAccount says why a text is not the namespace and the name of one.
func CheckServiceAccount(account string) error {
	namespace, name, _ := strings.Cut(account, "/")
	if len(validation.IsDNS1123Label(namespace))+len(validation.IsDNS1123Subdomain(name)) > 0 {
		return fmt.Errorf("--service-account: %q is not NAMESPACE/NAME", account)
	}
	return nil
}

// asServiceAccount returns a configuration that calls the same cluster as a service account.
// The given one is used only to get that account's tokens, which are never stored.
func asServiceAccount(host *rest.Config, account string) (*rest.Config, error) {
	if err := CheckServiceAccount(account); err != nil {
		return nil, err
	}
	namespace, name, _ := strings.Cut(account, "/")
	client, err := typedcorev1.NewForConfig(host)
	if err != nil {
		return nil, fmt.Errorf("using the kubeconfig: %w", err)
	}
	tokens := &accountTokens{accounts: client.ServiceAccounts(namespace), account: account, name: name}
	config := rest.AnonymousClientConfig(host)
	config.Wrap(transport.ResettableTokenSourceWrapTransport(transport.NewCachedTokenSource(tokens)))
	return config, nil
}

// accountTokens is called by one goroutine at a time.
type accountTokens struct {
	accounts      typedcorev1.ServiceAccountInterface
	account, name string
	last          string
}

// Token says that a token expires at half of its life, so that it outlasts a renewal that fails.
func (a *accountTokens) Token() (*oauth2.Token, error) {
	ctx, cancel := context.WithTimeout(Quiet(context.Background()), Timeout)
	defer cancel()
	request := &authenticationv1.TokenRequest{Spec: authenticationv1.TokenRequestSpec{ExpirationSeconds: new(int64(accountTokenLife.Seconds()))}}
	answer, err := a.accounts.CreateToken(ctx, a.name, request, metav1.CreateOptions{})
	switch {
	case err == nil:
		a.last = answer.Status.Token
		life := time.Duration(*answer.Spec.ExpirationSeconds) * time.Second
		return &oauth2.Token{AccessToken: a.last, Expiry: time.Now().Add(life / 2)}, nil
	case a.last != "":
		klog.ErrorS(err, "Cannot renew the token of --service-account; the last one serves while it can", "account", a.account)
		return &oauth2.Token{AccessToken: a.last, Expiry: time.Now().Add(accountRetry)}, nil
	}
	return nil, &AccountError{a.account, err}
}

// AccountError means that the service account has never had a token.
type AccountError struct {
	account string
	cause   error
}

func (e *AccountError) Error() string {
	return fmt.Sprintf("cannot get a token for --service-account %s: %v", e.account, e.cause)
}

func (e *AccountError) Unwrap() error { return e.cause }
